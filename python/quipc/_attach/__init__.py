"""`quipc.attach`: compiles the forward and backward pass inside another library's trainer."""
