# Two machines of four GPUs. Run this on each, with its own rank and the first machine's address:
#
#     accelerate launch --config_file recipes/launch/multi-node.yaml \
#         --machine_rank RANK --main_process_ip ADDRESS -m alignment_lab study llama-7b --out SHARED_DIR
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8  # over all machines; train.batch_size must be a multiple of it
main_process_port: 29500
rdzv_backend: static
mixed_precision: "no"  # the recipe's model.precision decides
