// Snapshotcontroller runs external-snapshotter's controller for the test cluster, as its own snapshot-controller
// does with --enable-distributed-snapshotting. That program links an API server, which takes minutes to compile.
package main

import (
	"flag"
	"time"

	"github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned"
	snapshotscheme "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/scheme"
	"github.com/kubernetes-csi/external-snapshotter/client/v8/informers/externalversions"
	controller "github.com/kubernetes-csi/external-snapshotter/v8/pkg/common-controller"
	"github.com/kubernetes-csi/external-snapshotter/v8/pkg/metrics"
	"k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

// These are that program's defaults, but for distributed.
const (
	resync                 = 15 * time.Minute
	workers                = 10
	distributed            = true
	preventsModeConversion = true
	hasGroupSnapshots      = false
)

func retries() workqueue.TypedRateLimiter[string] {
	return workqueue.NewTypedItemExponentialFailureRateLimiter[string](time.Second, 5*time.Minute)
}

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the client configuration")
	klog.InitFlags(nil)
	flag.Parse()
	config, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	runtime.Must(err)
	config.QPS = -1                                         // no limit, since tests wait for it
	runtime.Must(snapshotscheme.AddToScheme(scheme.Scheme)) // for events

	coreClient, snapshotClient := kubernetes.NewForConfigOrDie(config), versioned.NewForConfigOrDie(config)
	coreCaches, snapshotCaches := informers.NewSharedInformerFactory(coreClient, resync), externalversions.NewSharedInformerFactory(snapshotClient, resync)
	core, snapshots := coreCaches.Core().V1(), snapshotCaches.Snapshot().V1()
	c := controller.NewCSISnapshotCommonController(snapshotClient, coreClient,
		snapshots.VolumeSnapshots(), snapshots.VolumeSnapshotContents(), snapshots.VolumeSnapshotClasses(), nil, nil, nil,
		core.PersistentVolumeClaims(), core.PersistentVolumes(), core.Nodes(),
		metrics.NewMetricsManager(), resync, retries(), retries(), retries(), retries(),
		distributed, preventsModeConversion, hasGroupSnapshots)
	coreCaches.Start(wait.NeverStop)
	snapshotCaches.Start(wait.NeverStop)
	c.Run(workers, wait.NeverStop, nil)
}
