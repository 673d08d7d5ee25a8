#ifndef QUIPC_TEST_RUNTIME_MODEL_H
#define QUIPC_TEST_RUNTIME_MODEL_H

#include "Fixture.h"

namespace quipc::test {

enum ModelSegment : uint8_t { State, Module, Inputs, Status, Arena };
enum ModelTensor : uint8_t { Weight, Factor, Ids, Rates, Loss, Norm, Fault };

/// A step adds lr * ids[0, 0] to the weight; the loss is weight * factor.
inline fb::ArtifactT modelArtifact() {
  using fb::DType, fb::Role, fb::SegmentKind;
  fb::ArtifactT model = emptyArtifact();
  addSegment(model, SegmentKind::State, 8);
  addSegment(model, SegmentKind::Module, 256);
  addSegment(model, SegmentKind::Inputs, 48);
  addSegment(model, SegmentKind::Status, 24);
  addSegment(model, SegmentKind::Arena, 512);
  uint32_t derived = addSegment(model, SegmentKind::Derived, 64);
  addTensor(model, Role::Parameter, "weight", DType::F64, {1}, State);
  addTensor(model, Role::Frozen, "factor", DType::F64, {}, Module);
  addTensor(model, Role::Input, "ids", DType::I64, {2, 3}, Inputs);
  addTensor(model, Role::Hyperparameters, "", DType::F64, {1, 2}, derived);
  addTensor(model, Role::Loss, "", DType::F64, {}, Status);
  addTensor(model, Role::GradNorm, "", DType::F64, {}, Status, 8);
  addTensor(model, Role::IndexFault, "", DType::I64, {}, Status, 16);
  model.hyperparameters = {0.5, 7};
  model.hyperparameter_names = {"lr", "patience"};
  model.index_checks.push_back(std::make_unique<fb::IndexCheckT>(
      fb::IndexCheckT{{}, Fault, Ids, 0, 10, "at embed (model.py:3)"}));

  fb::Region ids(Inputs, 0, 48), fault(Status, 16, 8);
  fb::ProgramT &step = *model.programs[1];
  addLaunch(model, step, "checkIds", {ids, fault});
  addLaunch(model, step, "update",
            {ids,
             fault,
             {derived, 0, 64},
             {Module, 0, 8},
             {State, 0, 8},
             {Status, 0, 8},
             {Status, 8, 8}});
  return model;
}

} // namespace quipc::test

#endif // QUIPC_TEST_RUNTIME_MODEL_H
