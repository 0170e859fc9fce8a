"""An ordinary LoRA fine-tune with stock TRL, which docs/audit.md then audits. It does not use this toolkit.

python examples/sft_dolly.py HuggingFaceTB/SmolLM2-1.7B dolly/train.jsonl sft-dolly
"""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, data, output_dir = sys.argv[1:]
bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()  # Elsewhere it is very slow.

# The first 64 short rows, each a `prompt` and a `completion`, keep this to minutes on a CPU.
rows = load_dataset("json", data_files=data, split="train")
rows = rows.filter(lambda row: len(row["prompt"]) + len(row["completion"]) <= 200).select(range(64))
rows = rows.map(lambda row: {"prompt": row["prompt"] + "\n\n"})

SFTTrainer(
    model=model,
    train_dataset=rows,
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=SFTConfig(
        output_dir=output_dir,
        model_init_kwargs={"dtype": torch.bfloat16 if bf16 else torch.float32},
        bf16=bf16,
        max_steps=32,
        per_device_train_batch_size=6,
        learning_rate=5e-4,
        logging_steps=2,
        save_steps=8,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        seed=0,
    ),
).train()
