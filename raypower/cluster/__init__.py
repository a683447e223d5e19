"""The actors, under the names by which the first release finds them on an upgraded node.

Ray sends an actor's class to a node by name, and a client asks the head node for a coordinator by
name. Nothing else belongs here.
"""
