# Any flag of `ddp-coordinator --help`. The unit gives the certificate, the tokens and the state.
listen: 0.0.0.0:7470
http: 0.0.0.0:7471
