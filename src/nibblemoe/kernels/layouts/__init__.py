"""Where each device keeps the codes and scales of packed weights."""
