package agent

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// serveHTTP serves health checks and metrics in the background. It fails only if the address is invalid. If the port is
// in use it keeps retrying, and the rest of the agent runs meanwhile.
func (a *agent) serveHTTP(ctx context.Context) error {
	if a.Listen == "" {
		return nil
	}
	if _, err := net.ResolveTCPAddr("tcp", a.Listen); err != nil {
		return fmt.Errorf("serving health checks and metrics: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(prometheus.Gatherers{prometheus.DefaultGatherer, a.metrics.registry}, promhttp.HandlerOpts{DisableCompression: true}))
	// Liveness does not depend on the API server, since restarting the agent would not bring that back.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !a.ready.Load() {
			http.Error(w, "the drivers are not yet installed, or the cluster's claims, volumes and classes not yet listed", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() {
		for ctx.Err() == nil {
			listener, err := new(net.ListenConfig).Listen(ctx, "tcp", a.Listen)
			a.setProblem("metrics", wrap("metrics are not served", err), "free that port, or install with another")
			if err == nil {
				_ = server.Serve(listener) // if it ends early, the loop listens again
			}
			sleep(ctx, retryPeriod, nil)
		}
	}()
	return nil
}

// wrap adds context to err, and returns nil if err is nil.
func wrap(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", what, err)
}
