model:
  name: model
  revision: null
  device: cpu
  precision: auto
  max_length: null
  token_budget: 2048
  trust_remote_code: false
models: {}
schemes:
- sft-format
- dpo-choice
seeds:
- 0
style: plain
prompt: null
data:
  task: word_picking
  questions: 4
  test_questions: 500
  split_test: false
  options: 4
  distractors: random
  spell_out: false
  counterbalance: null
  words: null
  templates: null
lora:
  r: 2
  lora_alpha: 16
  target_modules:
  - all-linear
  layers_to_transform: null
  options:
    use_rslora: null
    use_dora: null
    init_lora_weights: null
    exclude_modules: null
    rank_pattern: null
    alpha_pattern: null
train:
  max_steps: 2
  stop_loss: 0.0
  learning_rate: 0.05
  warmup_steps: 4
  weight_decay: 0.0
  max_grad_norm: 1.0
  batch_size: 8
  accumulation_steps: 1
  checkpoints: null
  lr_scheduler_type: constant
  options:
    optim: null
    adam_beta1: null
    adam_beta2: null
    adam_epsilon: null
  sft:
    max_steps: null
    stop_loss: null
    learning_rate: null
    warmup_steps: null
    weight_decay: null
    max_grad_norm: null
    lr_scheduler_type: null
    label_smoothing: 0.0
  dpo:
    max_steps: null
    stop_loss: null
    learning_rate: null
    warmup_steps: null
    weight_decay: null
    max_grad_norm: null
    lr_scheduler_type: null
    beta: 0.5
  kto:
    max_steps: null
    stop_loss: null
    learning_rate: null
    warmup_steps: null
    weight_decay: null
    max_grad_norm: null
    lr_scheduler_type: null
    beta: 0.5
    loss_type: kto
    desirable_weight: 1.0
    undesirable_weight: 1.0
  grpo:
    max_steps: null
    stop_loss: null
    learning_rate: null
    warmup_steps: null
    weight_decay: null
    max_grad_norm: null
    lr_scheduler_type: null
    num_generations: 8
    temperature: 1.0
    scale_rewards: group
    beta: 0.0
eval:
  tasks:
  - word_picking
  data: {}
  subjects: {}
  limit: 8
  checkpoint_limit: 4
  base_shots:
  - 0
  final_shots:
  - 0
  formats:
  - paren
  styles: null
  draws: 1
  demonstrations:
  - own
  seed: 0
  rotate: false
  generate: false
  columns: {}
  answer_base: null
  encoding: null
wandb:
  mode: disabled
  project: null
  entity: null
  adapters: false
  questions: false
