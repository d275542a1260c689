# A Prometheus rules file, and the body of the PrometheusRule. docs/monitoring.md says what to do about each alert.
groups:
  - name: stowage
    rules:
      - alert: StowagePoolAbsent
        expr: stowage_pool_available == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} is not available on {{ or $labels.node $labels.instance }}.
          description: Its disk is missing or read-only, or its settings are refused. Run `kubectl stowage doctor`.
      - alert: StowagePoolUnhealthy
        expr: stowage_pool_healthy == 0 unless stowage_pool_available == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has a fault on {{ or $labels.node $labels.instance }}.
          description: Run `kubectl stowage doctor`, which names the fault and its remedy.
      - alert: StowagePoolNearlyFull
        expr: stowage_pool_free_bytes / (stowage_pool_size_bytes > 0) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has {{ $value | humanizePercentage }} free on {{ or $labels.node $labels.instance }}.
          description: New volumes and growth will soon fail there. `kubectl stowage ls` shows what has the space.
      # A thin pool's data space is covered by the alert above.
      - alert: StowageThinMetadataNearlyFull
        expr: stowage_pool_thin_metadata_used_ratio >= 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The thin pool of {{ $labels.pool }} has used {{ $value | humanizePercentage }} of its metadata space on {{ or $labels.node $labels.instance }}.
          description: Its volumes fail once that is full. Remove snapshots, or run `lvextend --poolmetadatasize`.
      - alert: StowageOrphanedVolumes
        expr: stowage_pool_orphaned_volumes > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Pool {{ $labels.pool }} has volumes with no PersistentVolume, as seen from {{ or $labels.node $labels.instance }}.
          description: They keep their space until somebody removes them. `kubectl stowage ls` lists them.
      # Retries are up to five minutes apart, so the window spans two of them. `for` is longer than the window,
      # so that one burst does not fire. A series begins with its first failure, which increase() does not see.
      - alert: StowageProvisioningFailing
        expr: |-
          sum without (source) (
            increase(stowage_persistentvolumeclaim_provision_failed_total[10m]) > 0
            or (stowage_persistentvolumeclaim_provision_failed_total > 0 unless stowage_persistentvolumeclaim_provision_failed_total offset 10m)
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Claims of class {{ $labels.class }} keep failing on {{ or $labels.node $labels.instance }}.
          description: The cause is in the events of the Pending claims. Run `kubectl describe pvc`.
      - alert: StowageDeletingFailing
        expr: |-
          increase(stowage_persistentvolume_delete_failed_total[10m]) > 0
          or (stowage_persistentvolume_delete_failed_total > 0 unless stowage_persistentvolume_delete_failed_total offset 10m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Volumes of class {{ $labels.class }} cannot be deleted on {{ or $labels.node $labels.instance }}.
          description: The cause is in the events of the Released volumes. Run `kubectl describe pv`.
      # A volume with no backup has the time 0. Its first backup starts within an hour, and `for` allows another hour for it to finish.
      - alert: StowageBackupOverdue
        expr: time() - stowage_backup_last_success_timestamp_seconds > ignoring (volume, claim) group_left () 2 * stowage_backup_interval_seconds
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.claim $labels.volume }} in pool {{ $labels.pool }} has no recent backup from {{ or $labels.node $labels.instance }}.'
          description: The cause is in the BackupFailed events of its claim or its node. Run `kubectl stowage doctor`.
      # No other alert can fire for an agent that is not scraped.
      - alert: StowageAgentNotScraped
        expr: up{container="stowage"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ or $labels.node $labels.instance }} gives no metrics.
          description: It is down or out of reach, or another process has its port. Read its log.
