# Measure each GPU's lead and name the straggler. No cap is touched, and no privilege is needed.
mode: observe

# The name that `raypower status` shows. Default: the Ray Train run's.
# name: llama-pretraining
