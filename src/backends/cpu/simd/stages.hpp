// The stages of a call: gather, gate and up, down, and combine.

/// Where a slot's activations for a column are, within its team's.
template <class Arithmetic>
HWY_INLINE Word* word_of(const Operands& operands, const Team& team, int slot, uint32_t column) {
  const size_t word = column / Arithmetic::kWordColumns;
  return operands.of(team) + (word / kChunkWords * team.size + slot) * kChunkWords +
         word % kChunkWords;
}

template <class Arithmetic>
void gather(const Call& call, const Team& team_in_memory) {
  // Copies, which the stores cannot change.
  const Team team = team_in_memory;
  const Matrix x = call.job.x;
  const Operands inputs = call.work.inputs;
  const int columns = call.layout.gate_up.columns;
  for (int slot = 0; slot < team.size; ++slot) {
    const int token = call.work.tokens[team.first + slot];
    for (int column = 0; column < columns; column += kLanes) {
      Arithmetic::store(load_floats(x, token, column),
                        word_of<Arithmetic>(inputs, team, slot, column));
    }
  }
}

/// One slot's sums over a panel.
struct PanelSums {
  const float* sums;
  const float* factors;
  const float* biases;  ///< May be null.

  /// A row's value for an input that was multiplied by `input_weight`.
  [[nodiscard]] HWY_INLINE Floats at(int row, float input_weight) const {
    const Floats factor = hn::Mul(hn::Load(kFloats, factors + row), hn::Set(kFloats, input_weight));
    const Floats bias = biases != nullptr ? hn::Load(kFloats, biases + row) : hn::Zero(kFloats);
    return hn::MulAdd(hn::Load(kFloats, sums + row), factor, bias);
  }
};

/// Calls finish(panel, slot, sums) for each of the task's panels and slots.
template <class Multiplier, class Finish>
HWY_INLINE void multiply_panels(const Call& call, const Task& task, const PackedMatrix& matrix,
                                const Operands& operands, Finish finish) {
  const Team& team = task.team;
  const std::byte* expert = call.job.packed + team.expert * call.layout.bytes();
  alignas(64) std::array<float, size_t{kTeamSlots} * kPanelRows> sums;
  Multiplier multiplier(team.size);
  for (int panel = task.first_panel; panel < task.first_panel + task.panels; ++panel) {
    const std::byte* header = expert + matrix.offset + panel * matrix.panel_bytes;
    const Product product{reinterpret_cast<const uint8_t*>(header) + matrix.header_bytes,
                          matrix.columns, operands.of(team), team.size, sums.data()};
    if (call.spec.format == Format::mxfp4) {
      multiplier.template multiply<Format::mxfp4>(product);
    } else {
      multiplier.template multiply<Format::nvfp4>(product);
    }
    const auto* factors = reinterpret_cast<const float*>(header);
    const float* biases = call.spec.has_bias ? factors + kPanelRows : nullptr;
    for (int slot = 0; slot < team.size; ++slot) {
      finish(panel, slot, PanelSums{&sums[size_t{kPanelRows} * slot], factors, biases});
    }
  }
}

template <class Arithmetic>
HWY_FLATTEN HWY_NOINLINE void activate_panel(const Call& call, const Team& team, int panel,
                                             int slot, const PanelSums& sums) {
  const float weight = call.spec.weights_on_input ? call.work.weights[team.first + slot] : 1;
  const int outputs = call.layout.gate_up.panel_outputs;
  for (int row = 0; row < outputs; row += kLanes) {
    const Real gate = sums.at(row, weight);
    const Real up = sums.at(kPanelRows - outputs + row, weight);
    Arithmetic::store(*activate(call.spec.activation, gate, up),
                      word_of<Arithmetic>(call.work.hidden, team, slot, panel * outputs + row));
  }
}

template <class Multiplier>
void gate_up(const Call& call, const Task& task) {
  multiply_panels<Multiplier>(call, task, call.layout.gate_up, call.work.inputs,
                              [&](int panel, int slot, const PanelSums& sums) MOE4_LAMBDA {
                                activate_panel<typename Multiplier::Arithmetic>(call, task.team,
                                                                                panel, slot, sums);
                              });
}

template <class Multiplier>
void down(const Call& call, const Task& task) {
  const auto store = [&](int64_t panel, int slot, const PanelSums& sums) MOE4_LAMBDA {
    const int64_t place = task.team.first + slot;
    const Floats weight =
        hn::Set(kFloats, call.spec.weights_on_input ? 1 : call.work.weights[place]);
    float* outputs = call.work.outputs + place * call.layout.down.outputs() + panel * kPanelRows;
    for (int row = 0; row < kPanelRows; row += kLanes) {
      hn::Store(hn::Mul(sums.at(row, 1), weight), kFloats, outputs + row);
    }
  };
  multiply_panels<Multiplier>(call, task, call.layout.down, call.work.hidden, store);
}

/// Adds up a token's slots in the order of its choices.
void combine(const Call& call, int token) {
  const Slots& slots = call.job.slots;
  std::array<const float*, kMaxTopK> outputs;
  int count = 0;
  for (int choice = 0; choice < slots.top_k; ++choice) {
    const int64_t place = call.work.places[token * slots.top_k + choice];
    if (place == Slots::kNone) continue;
    outputs[count++] = call.work.outputs + place * call.layout.down.outputs();
  }
  if (count == 0 && slots.masked()) return;
  const Matrix out = call.job.out;
  for (int64_t column = 0; column < out.columns; column += kLanes) {
    Floats sum = hn::Zero(kFloats);
    for (int i = 0; i < count; ++i) sum = hn::Add(sum, hn::Load(kFloats, outputs[i] + column));
    store_floats(sum, out, token, column);
  }
}
