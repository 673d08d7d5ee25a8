"""The workloads in PyTorch and its libraries, tuned as an expert would. No peer imports quipc.

A change may make a peer faster, but never slower.
"""
