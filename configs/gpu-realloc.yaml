# Train faster under a budget: watts go from GPUs that arrive early to those that arrive late,
# also from one node to another.
mode: gpu-realloc

# The most that the job's GPU caps may add up to (not wall watts): here four 700 W GPUs at 600 W.
# A straggler can be given watts only while it is under its ceiling, so keep this below the
# sum of the ceilings.
budget_w: 2400

# The same limit for the job's GPUs on any one node.
# node_budget_w: 1300

# The ceiling for one GPU. Default: the cap found. Only this setting lets a cap go above that.
# max_cap_w: 700
