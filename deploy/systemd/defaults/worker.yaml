# Any flag of `ddp-worker --help`, for all of this host's workers. The unit gives the device, the
# name, the authority and the token.
#
# coordinator: head.example.com
# read-root: [/srv/datasets]
# write-root: [/srv/runs]
