// RUN: quipc-opt %s --split-input-file --verify-diagnostics --qexec-verify-links

!bytes = memref<8xi8>

// Each waits for the other's message before it sends its own.
module attributes {quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 1>,
                                    #quip.channel<sender = 1, receiver = 0, bytes = 8, slots = 1>]} {
  module @device0 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : !bytes
      // expected-error @below {{would keep device 0 waiting for ever}}
      %0 = qexec.receive 1 phase 0 (%data : !bytes)
      %1 = qexec.send 0 phase 0 (%data : !bytes) after(%0)
      return
    }
  }
  module @device1 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : !bytes
      %0 = qexec.receive 0 phase 0 (%data : !bytes)
      %1 = qexec.send 1 phase 0 (%data : !bytes) after(%0)
      return
    }
  }
}

// -----

!bytes = memref<8xi8>

// The second message has no slot until the receiver has passed the agreement, which waits for the sender.
module attributes {quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 1>]} {
  module @device0 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : !bytes
      %votes = qexec.view %buffer : memref<1xf64>
      %0 = qexec.send 0 phase 0 (%data : !bytes)
      // expected-error @below {{would keep device 0 waiting for ever}}
      %1 = qexec.send 0 phase 0 (%data : !bytes) after(%0)
      %2 = qexec.agree (%votes : memref<1xf64>) after(%1)
      return
    }
  }
  module @device1 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : !bytes
      %votes = qexec.view %buffer : memref<1xf64>
      %0 = qexec.agree (%votes : memref<1xf64>)
      %1 = qexec.receive 0 phase 0 (%data : !bytes) after(%0)
      %2 = qexec.receive 0 phase 0 (%data : !bytes) after(%1)
      return
    }
  }
}

// -----

module attributes {quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 1>]} {
  module @device0 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : memref<8xi8>
      // expected-error @below {{sends what is never received}}
      %0 = qexec.send 0 phase 0 (%data : memref<8xi8>)
      return
    }
  }
  module @device1 {
    func.func @step() {
      return
    }
  }
}

// -----

module attributes {quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 1>]} {
  module @device0 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : memref<8xi8>
      %0 = qexec.send 0 phase 0 (%data : memref<8xi8>)
      return
    }
  }
  module @device1 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : memref<4xi8>
      // expected-error @below {{expects another size or micro-batch than is sent}}
      %0 = qexec.receive 0 phase 0 (%data : memref<4xi8>)
      return
    }
  }
}

// -----

module attributes {quip.channels = [#quip.channel<sender = 0, receiver = 1, bytes = 8, slots = 1>]} {
  module @device0 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : memref<8xi8>
      %0 = qexec.send 0 phase 0 (%data : memref<8xi8>) {micro_batch = 0 : si64}
      return
    }
  }
  module @device1 {
    func.func @step() {
      %buffer = qexec.buffer 8
      %data = qexec.view %buffer : memref<8xi8>
      // expected-error @below {{expects another size or micro-batch than is sent}}
      %0 = qexec.receive 0 phase 0 (%data : memref<8xi8>) {micro_batch = 1 : si64}
      return
    }
  }
}

// -----

module attributes {quip.channels = [#quip.channel<sender = 1, receiver = 0, bytes = 8, slots = 1>]} {
  func.func @step() {
    %buffer = qexec.buffer 8
    %data = qexec.view %buffer : memref<8xi8>
    // expected-error @below {{does not fit its channel}}
    %0 = qexec.send 0 phase 0 (%data : memref<8xi8>)
    return
  }
}

// -----

module {
  module @device0 {
    func.func @step() {
      return
    }
  }
  // expected-error @below {{this device lacks the program step}}
  module @device1 {}
}
