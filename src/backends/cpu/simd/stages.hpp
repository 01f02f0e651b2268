// The stages of a call: gather, gate and up, down, and combine.

/// Where a slot's activations for a column are, within its team's.
template <class Arithmetic>
HWY_INLINE Word* word_of(const Operands& operands, const Team& team, int slot, uint32_t column) {
  const size_t word = column / Arithmetic::kWordColumns;
  return operands.of(team) + (word / kChunkWords * team.size + slot) * kChunkWords +
         word % kChunkWords;
}

template <class Arithmetic>
void gather(const Wave& wave, const Team& team, int member) {
  constexpr int kChunkColumns = kChunkWords * Arithmetic::kWordColumns;
  const Matrix x = wave.job.x;  // A copy, which the stores cannot change.
  const int token = wave.slot(team.first + member).token;
  const int columns = wave.layout.gate_up.columns;
  for (int first = 0; first < columns; first += kChunkColumns) {
    Word* to = word_of<Arithmetic>(wave.work.inputs, team, member, first);
    for (int column = first; column < std::min(columns, first + kChunkColumns); column += kLanes) {
      Arithmetic::store(load_floats(x, token, column), to);
      to += kLanes / Arithmetic::kWordColumns;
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
HWY_INLINE void multiply_panels(const Wave& wave, const Task& task, const PackedMatrix& matrix,
                                const Operands& operands, Finish finish) {
  const Team& team = task.team;
  const std::byte* expert = wave.expert_of(team);
  alignas(64) std::array<float, size_t{kTeamSlots} * kPanelRows> sums;
  Multiplier multiplier(team.size);
  for (int panel = task.first_panel; panel < task.first_panel + task.panels; ++panel) {
    const std::byte* header = expert + matrix.offset + panel * matrix.panel_bytes;
    const Product product{reinterpret_cast<const uint8_t*>(header) + matrix.header_bytes,
                          matrix.columns, operands.of(team), team.size, sums.data()};
    if (wave.spec.format == Format::mxfp4) {
      multiplier.template multiply<Format::mxfp4>(product);
    } else {
      multiplier.template multiply<Format::nvfp4>(product);
    }
    const auto* factors = reinterpret_cast<const float*>(header);
    const float* biases = wave.spec.has_bias ? factors + kPanelRows : nullptr;
    for (int slot = 0; slot < team.size; ++slot) {
      finish(panel, slot, PanelSums{&sums[size_t{kPanelRows} * slot], factors, biases});
    }
  }
}

template <class Arithmetic>
HWY_FLATTEN HWY_NOINLINE void activate_panel(const Wave& wave, const Team& team, int panel,
                                             int slot, const PanelSums& sums) {
  const float weight = wave.spec.weights_on_input ? wave.slot(team.first + slot).weight : 1;
  const int outputs = wave.layout.gate_up.panel_outputs;
  for (int row = 0; row < outputs; row += kLanes) {
    const Real gate = sums.at(row, weight);
    const Real up = sums.at(kPanelRows - outputs + row, weight);
    Arithmetic::store(*activate(wave.spec.activation, gate, up),
                      word_of<Arithmetic>(wave.work.hidden, team, slot, panel * outputs + row));
  }
}

template <class Multiplier>
void gate_up(const Wave& wave, const Task& task) {
  multiply_panels<Multiplier>(wave, task, wave.layout.gate_up, wave.work.inputs,
                              [&](int panel, int slot, const PanelSums& sums) MOE4_LAMBDA {
                                activate_panel<typename Multiplier::Arithmetic>(wave, task.team,
                                                                                panel, slot, sums);
                              });
}

template <class Multiplier>
void down(const Wave& wave, const Task& task) {
  const auto store = [&](int64_t panel, int slot, const PanelSums& sums) MOE4_LAMBDA {
    const int index = task.team.first + slot;
    const Floats weight =
        hn::Set(kFloats, wave.spec.weights_on_input ? 1 : wave.slot(index).weight);
    float* outputs = wave.output(index) + panel * kPanelRows;
    for (int row = 0; row < kPanelRows; row += kLanes) {
      hn::Store(hn::Mul(sums.at(row, 1), weight), kFloats, outputs + row);
    }
  };
  multiply_panels<Multiplier>(wave, task, wave.layout.down, wave.work.hidden, store);
}

/// A token's first slot in a wave adds up all that it has there, after those of earlier waves.
void combine(const Wave& wave, int index) {
  const Slot& slot = wave.slot(index);
  if (slot.previous >= wave.first) return;
  const Matrix out = wave.job.out;
  float* partial = wave.work.partial_sums + slot.token * out.columns;
  std::array<const float*, kMaxTopK> terms;
  int count = 0;
  if (slot.previous != Slot::kNone) terms[count++] = partial;
  int next = wave.first + index;
  for (; next != Slot::kNone && next < wave.first + wave.size; next = wave.work.slots[next].next) {
    terms[count++] = wave.output(next - wave.first);
  }
  for (int64_t column = 0; column < out.columns; column += kLanes) {
    Floats sum = hn::Load(kFloats, terms[0] + column);
    for (int i = 1; i < count; ++i) sum = hn::Add(sum, hn::Load(kFloats, terms[i] + column));
    if (next == Slot::kNone) {
      store_floats(sum, out, slot.token, column);
    } else {
      hn::Store(sum, kFloats, partial + column);
    }
  }
}

void clear(const Matrix& out, int token) {
  for (int64_t column = 0; column < out.columns; column += kLanes) {
    store_floats(hn::Zero(kFloats), out, token, column);
  }
}
