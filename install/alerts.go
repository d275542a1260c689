package install

import _ "embed"

// Alerts is the chart's Prometheus rules file, which the manifests share.
//
//go:embed chart/alerts.yaml
var Alerts string
