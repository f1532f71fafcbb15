groups:
  - name: ddpctl
    rules:
      - alert: DdpCoordinatorDown
        expr: up{job="ddpctl"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. Running jobs go on, but nothing starts or recovers.
      - alert: DdpWorkersLost
        expr: increase(ddp_events_total{kind="lost"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Workers were lost. The dashboard names them.
      - alert: DdpWorkerQuarantined
        expr: ddp_workers{state="quarantined"} > 0
        labels: {severity: critical}
        annotations:
          summary: A worker computed wrong results.
      - alert: DdpJobStalled
        expr: ddp_job_stalled == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} makes no progress. ddpctl status says where it hangs.
      - alert: DdpJobWaiting
        expr: ddp_job_state{state="waiting"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} has fewer workers than its minimum.
      - alert: DdpGpuHot
        expr: ddp_gpu_temperature_celsius > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The GPU of {{ $labels.worker }} is over 85 °C.
      - alert: DdpGpuErrors
        expr: increase(ddp_gpu_ecc_errors_total[1h]) > 0 or delta(ddp_gpu_xid_errors[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The GPU of {{ $labels.worker }} reports errors. Drain it.
