def require_room(*a): pass
