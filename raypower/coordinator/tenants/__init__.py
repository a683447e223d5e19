"""What competes for watts. `tenant` has the interface that each kind gives the arbiter."""
