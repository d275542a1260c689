package provisioner

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller/metrics"
)

type poolMetrics struct {
	operations                    metrics.Metrics
	total, free, volumes, orphans *prometheus.GaugeVec
	failures                      *prometheus.CounterVec
}

func newMetrics() poolMetrics {
	byPool := []string{"pool"}
	gauge := func(name, help string) *prometheus.GaugeVec {
		return promauto.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, byPool)
	}
	m := poolMetrics{
		operations: metrics.New("stowage"),
		total:      gauge("stowage_pool_size_bytes", "The size of a node-local pool's filesystem."),
		free:       gauge("stowage_pool_free_bytes", "What new volumes can have of a node-local pool."),
		volumes:    gauge("stowage_pool_volumes", "Volumes in the pool, at the last round of housekeeping."),
		orphans:    gauge("stowage_pool_orphaned_volumes", "Volumes that were made for a claim and have no PersistentVolume."),
		failures:   promauto.NewCounterVec(prometheus.CounterOpts{Name: "stowage_housekeeping_failures_total", Help: "Rounds of housekeeping that failed."}, byPool),
	}
	prometheus.MustRegister(
		m.operations.PersistentVolumeClaimProvisionTotal, m.operations.PersistentVolumeClaimProvisionFailedTotal, m.operations.PersistentVolumeClaimProvisionDurationSeconds,
		m.operations.PersistentVolumeDeleteTotal, m.operations.PersistentVolumeDeleteFailedTotal, m.operations.PersistentVolumeDeleteDurationSeconds)
	return m
}

// serveHTTP keeps /healthz apart from the API server, since a restart would not bring that back.
func (p *provisioner) serveHTTP(ctx context.Context) error {
	if p.Listen == "" {
		return nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", p.Listen)
	if err != nil {
		return fmt.Errorf("serving health checks and metrics: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(prometheus.DefaultGatherer, promhttp.HandlerOpts{DisableCompression: true}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !p.caches.synced() {
			http.Error(w, "the cluster's claims, volumes and classes are not yet listed", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // if it ends, the liveness probe has the pod restarted
	return nil
}
