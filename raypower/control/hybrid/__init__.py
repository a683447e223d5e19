"""The policy for jobs with stages or groups, which it steers by each GPU's busy time."""
