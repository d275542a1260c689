package agent

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller/metrics"

	"stowage/backends"
	"stowage/driver/flex"
)

type metricSet struct {
	registry   *prometheus.Registry
	operations metrics.Metrics

	total, free, volumes, orphans, available, healthy *prometheus.GaugeVec
	failures                                          *prometheus.CounterVec

	thinData, thinMetadata *prometheus.GaugeVec

	lastBackup, backupInterval *prometheus.GaugeVec
	backupFailures             *prometheus.CounterVec

	// apiReachable has no labels. It is a vector so that the series is absent until its value is known.
	apiReachable *prometheus.GaugeVec
}

func newMetrics() metricSet {
	registry := prometheus.NewRegistry()
	in, byPool := promauto.With(registry), []string{"pool"}
	gauge := func(name, help string) *prometheus.GaugeVec {
		return in.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, byPool)
	}
	m := metricSet{
		registry:     registry,
		operations:   metrics.New("stowage"),
		total:        gauge("stowage_pool_size_bytes", "The size of a node-local pool's filesystem."),
		free:         gauge("stowage_pool_free_bytes", "What new volumes can have of a node-local pool."),
		thinData:     gauge("stowage_pool_thin_data_used_ratio", "The share of a thin pool's data space that is in use."),
		thinMetadata: gauge("stowage_pool_thin_metadata_used_ratio", "The share of a thin pool's metadata space that is in use."),
		volumes:      gauge("stowage_pool_volumes", "Volumes in the pool, at the last round of housekeeping."),
		orphans:      gauge("stowage_pool_orphaned_volumes", "Volumes that were made for a claim and have no PersistentVolume."),
		available:    gauge("stowage_pool_available", "0 if the pool is absent, refused or read-only on this node."),
		healthy:      gauge("stowage_pool_healthy", "0 if the pool is not available, or doctor last found a fault in it."),
		failures:     in.NewCounterVec(prometheus.CounterOpts{Name: "stowage_housekeeping_failures_total", Help: "Rounds of housekeeping that failed."}, byPool),
		apiReachable: in.NewGaugeVec(prometheus.GaugeOpts{Name: "stowage_api_reachable", Help: "0 if the agent cannot use the API server."}, nil),

		lastBackup: in.NewGaugeVec(prometheus.GaugeOpts{
			Name: "stowage_backup_last_success_timestamp_seconds", Help: "When a volume's last whole backup was taken, or 0 if none is known.",
		}, []string{"pool", "volume", "claim"}),
		backupInterval: gauge("stowage_backup_interval_seconds", "The pool's backup.every."),
		backupFailures: in.NewCounterVec(prometheus.CounterOpts{Name: "stowage_backup_failures_total", Help: "Scheduled backups and prunes that failed."}, []string{"pool", "operation"}),
	}
	registry.MustRegister(
		m.operations.PersistentVolumeClaimProvisionTotal, m.operations.PersistentVolumeClaimProvisionFailedTotal, m.operations.PersistentVolumeClaimProvisionDurationSeconds,
		m.operations.PersistentVolumeDeleteTotal, m.operations.PersistentVolumeDeleteFailedTotal, m.operations.PersistentVolumeDeleteDurationSeconds)
	return m
}

// setPool updates a pool's gauges, or removes them if this node does not have the pool.
func (m metricSet) setPool(p *flex.Pool, s state) {
	if !s.isPresent() {
		m.forgetCounts(p.Name)
		for _, gauge := range []*prometheus.GaugeVec{m.total, m.free, m.thinData, m.thinMetadata, m.available, m.healthy} {
			gauge.DeleteLabelValues(p.Name)
		}
		return
	}
	m.available.WithLabelValues(p.Name).Set(asNumber(s.problem() == nil))
	m.healthy.WithLabelValues(p.Name).Set(asNumber(s.problem() == nil && !s.hasFault))
	if s.problem() != nil {
		s.space = poolSpace{}
	}
	if p.Reach == backends.OwnNode {
		m.total.WithLabelValues(p.Name).Set(float64(s.space.Total))
		m.free.WithLabelValues(p.Name).Set(float64(s.space.Free))
	}
	// Even an empty thin pool uses some of its metadata space.
	if s.space.ThinMetadata > 0 {
		m.thinData.WithLabelValues(p.Name).Set(s.space.ThinData)
		m.thinMetadata.WithLabelValues(p.Name).Set(s.space.ThinMetadata)
	} else {
		m.thinData.DeleteLabelValues(p.Name)
		m.thinMetadata.DeleteLabelValues(p.Name)
	}
}

func (m metricSet) forgetCounts(pool string) {
	m.volumes.DeleteLabelValues(pool)
	m.orphans.DeleteLabelValues(pool)
}

func asNumber(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}
