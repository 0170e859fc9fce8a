# One process for each GPU of one machine. Set their number here or with --num_processes:
#
#     accelerate launch --config_file recipes/launch/multi-gpu.yaml -m alignment_lab study llama-7b
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"  # the recipe's model.precision decides
