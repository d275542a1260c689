# For `promtool test rules`. Samples are a minute apart, and only the alerts that are listed may fire.
rule_files: [../../../../install/chart/alerts.yaml]
tests:
  - name: an absent pool is neither unhealthy nor full, and a short absence is nothing
    interval: 1m
    input_series:
      - {series: 'stowage_pool_available{pool="gone", node="a"}', values: 0x30 1x10}
      - {series: 'stowage_pool_healthy{pool="gone", node="a"}', values: 0x30 1x10}
      - {series: 'stowage_pool_size_bytes{pool="gone", node="a"}', values: 0x30 100x10}
      - {series: 'stowage_pool_free_bytes{pool="gone", node="a"}', values: 0x30 50x10}
      - {series: 'stowage_pool_available{pool="gone", node="b"}', values: 1x17 0x2 1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: StowagePoolAbsent}
      - eval_time: 20m
        alertname: StowagePoolAbsent
        exp_alerts:
          - exp_labels: {severity: critical, pool: gone, node: a}
            exp_annotations:
              summary: Pool gone is not available on a.
              description: Its disk is missing or read-only, or its settings are refused. Run `kubectl stowage doctor`.
      - {eval_time: 20m, alertname: StowagePoolUnhealthy}
      - {eval_time: 20m, alertname: StowagePoolNearlyFull}
      - {eval_time: 32m, alertname: StowagePoolAbsent}

  - name: a fault, where the scrape adds no node label
    interval: 1m
    input_series:
      - {series: 'stowage_pool_available{pool="sick", instance="a:1"}', values: 1x30}
      - {series: 'stowage_pool_healthy{pool="sick", instance="a:1"}', values: 0x30}
      - {series: 'stowage_pool_available{pool="well", instance="a:1"}', values: 1x30}
      - {series: 'stowage_pool_healthy{pool="well", instance="a:1"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: StowagePoolUnhealthy}
      - eval_time: 20m
        alertname: StowagePoolUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, pool: sick, instance: "a:1"}
            exp_annotations:
              summary: Pool sick has a fault on a:1.
              description: Run `kubectl stowage doctor`, which names the fault and its remedy.

  - name: less than a tenth is free
    interval: 1m
    input_series:
      - {series: 'stowage_pool_size_bytes{pool="fast", node="a"}', values: 100x30}
      - {series: 'stowage_pool_free_bytes{pool="fast", node="a"}', values: 9x30}
      - {series: 'stowage_pool_size_bytes{pool="fast", node="b"}', values: 100x30}
      - {series: 'stowage_pool_free_bytes{pool="fast", node="b"}', values: 10x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: StowagePoolNearlyFull}
      - eval_time: 20m
        alertname: StowagePoolNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, pool: fast, node: a}
            exp_annotations:
              summary: Pool fast has 9% free on a.
              description: New volumes and growth will soon fail there. `kubectl stowage ls` shows what has the space.

  - name: a thin pool's metadata
    interval: 1m
    input_series:
      - {series: 'stowage_pool_thin_metadata_used_ratio{pool="fast", node="a"}', values: 0.75x10}
      - {series: 'stowage_pool_thin_metadata_used_ratio{pool="fast", node="b"}', values: 0.69x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: StowageThinMetadataNearlyFull}
      - eval_time: 8m
        alertname: StowageThinMetadataNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, pool: fast, node: a}
            exp_annotations:
              summary: The thin pool of fast has used 75% of its metadata space on a.
              description: Its volumes fail once that is full. Remove snapshots, or run `lvextend --poolmetadatasize`.

  - name: orphans that stay
    interval: 1m
    input_series:
      - {series: 'stowage_pool_orphaned_volumes{pool="fast", node="a"}', values: 1x40}
      - {series: 'stowage_pool_orphaned_volumes{pool="fast", node="b"}', values: 1x10 0x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: StowageOrphanedVolumes}
      - eval_time: 35m
        alertname: StowageOrphanedVolumes
        exp_alerts:
          - exp_labels: {severity: info, pool: fast, node: a}
            exp_annotations:
              summary: Pool fast has volumes with no PersistentVolume, as seen from a.
              description: They keep their space until somebody removes them. `kubectl stowage ls` lists them.

  - name: failures five minutes apart fire from the first one on, and one failure or one burst does not
    interval: 1m
    input_series:
      - {series: 'stowage_persistentvolumeclaim_provision_failed_total{class="stuck", node="a"}', values: _x20 1x4 2x4 3x4 4x4 5x4 6x30}
      - {series: 'stowage_persistentvolumeclaim_provision_failed_total{class="stuck", node="a", source="PersistentVolumeClaim"}', values: _x30 1x45}
      - {series: 'stowage_persistentvolumeclaim_provision_failed_total{class="once", node="a"}', values: _x20 1x55}
      - {series: 'stowage_persistentvolumeclaim_provision_failed_total{class="burst", node="a"}', values: _x20 5 8 9x53}
      - {series: 'stowage_persistentvolume_delete_failed_total{class="stuck", node="b"}', values: _x20 1x4 2x4 3x4 4x4 5x4 6x30}
      - {series: 'stowage_persistentvolume_delete_failed_total{class="once", node="b"}', values: _x20 1x55}
    alert_rule_test:
      - {eval_time: 34m, alertname: StowageProvisioningFailing}
      - eval_time: 35m
        alertname: StowageProvisioningFailing
        exp_alerts: &provisioning
          - exp_labels: {severity: warning, class: stuck, node: a}
            exp_annotations:
              summary: Claims of class stuck keep failing on a.
              description: The cause is in the events of the Pending claims. Run `kubectl describe pvc`.
      - {eval_time: 49m, alertname: StowageProvisioningFailing, exp_alerts: *provisioning}
      - {eval_time: 56m, alertname: StowageProvisioningFailing}
      - {eval_time: 34m, alertname: StowageDeletingFailing}
      - eval_time: 35m
        alertname: StowageDeletingFailing
        exp_alerts:
          - exp_labels: {severity: warning, class: stuck, node: b}
            exp_annotations:
              summary: Volumes of class stuck cannot be deleted on b.
              description: The cause is in the events of the Released volumes. Run `kubectl describe pv`.
      - {eval_time: 56m, alertname: StowageDeletingFailing}

  - name: an agent that does not answer
    interval: 1m
    input_series:
      - {series: 'up{container="stowage", node="a"}', values: 0x30}
      - {series: 'up{container="stowage", node="b"}', values: 1x30}
      - {series: 'up{container="other", node="a"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: StowageAgentNotScraped}
      - eval_time: 20m
        alertname: StowageAgentNotScraped
        exp_alerts:
          - exp_labels: {severity: warning, container: stowage, node: a}
            exp_annotations:
              summary: The agent on a gives no metrics.
              description: It is down or out of reach, or another process has its port. Read its log.

  - name: backups that have stopped or never begun, beside ones that are on time and a new volume's first
    interval: 5m
    input_series:
      - {series: 'stowage_backup_interval_seconds{pool="fast", node="a"}', values: 3600x120}
      - {series: 'stowage_backup_interval_seconds{pool="slow", node="a"}', values: 86400x120}
      - {series: 'stowage_backup_last_success_timestamp_seconds{pool="fast", volume="pv1", claim="shop/good", node="a"}', values: 0+300x120}
      - {series: 'stowage_backup_last_success_timestamp_seconds{pool="fast", volume="pv2", claim="shop/db", node="a"}', values: 0x11 3600x95 32400x12}
      - {series: 'stowage_backup_last_success_timestamp_seconds{pool="fast", volume="app/never", node="a"}', values: 0x107 32400x12}
      - {series: 'stowage_backup_last_success_timestamp_seconds{pool="fast", volume="app/new", node="a"}', values: _x60 0x14 22500+300x45}
      - {series: 'stowage_backup_last_success_timestamp_seconds{pool="slow", volume="pv3", claim="shop/logs", node="a"}', values: 3600x120}
    alert_rule_test:
      - {eval_time: 3h, alertname: StowageBackupOverdue}
      - eval_time: 6h
        alertname: StowageBackupOverdue
        exp_alerts:
          - exp_labels: {severity: warning, pool: fast, volume: pv2, claim: shop/db, node: a}
            exp_annotations:
              summary: shop/db in pool fast has no recent backup from a.
              description: The cause is in the BackupFailed events of its claim or its node. Run `kubectl stowage doctor`.
          - exp_labels: {severity: warning, pool: fast, volume: app/never, node: a}
            exp_annotations:
              summary: app/never in pool fast has no recent backup from a.
              description: The cause is in the BackupFailed events of its claim or its node. Run `kubectl stowage doctor`.
      - {eval_time: 9h, alertname: StowageBackupOverdue}
