"""The names by which a process of the first release finds raypower's code on an upgraded node.

Ray sends a class to a node as its name and its methods' names, and a client asks the head node
for a coordinator by name. Nothing else belongs here: the code is in `coordinator` and `agent`.
"""
