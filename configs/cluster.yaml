# An administrator's budgets: `raypower up configs/cluster.yaml`.
# A level takes budget_w (the sum of its GPUs' caps) or wall_w (that, plus node_overhead_w a node).

budget_w: 44 kW

# What one node draws at the wall besides its GPUs.
node_overhead_w: 2.6 kW

# A node's group is its Ray label of this name, or else its keeper's --rack.
group_label: rack
groups:
  rack-a: {wall_w: 34 kW}
  rack-b: {wall_w: 30 kW}

every_node: {budget_w: 5400}
# By host name, or the start of a Ray node id. These replace every_node.
nodes:
  gpu-07: {budget_w: 4400}

# Where GPUs that are idle, or that run jobs without raypower, may be capped: groups, nodes or
# `all`. Elsewhere they are only counted.
cap_others_on: [rack-b]
others_min_cap_w: 400

# On the head node. Put it on a volume, for the budgets to outlive that node.
# state_dir: /mnt/raypower
