"""What a job's steps show: lead, lateness, the straggler and its cause, energy, and proof."""
