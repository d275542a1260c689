//go:build e2e

package backup

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"stowage/tests/internal/cluster"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	sqlite = "/usr/bin/sqlite3 -bail -cmd '.timeout 60000' /data/db"
	schema = `pragma journal_mode = wal; pragma wal_autocheckpoint = 50;
		create table accounts(id integer primary key, balance, filler); create index by_filler on accounts(filler); create table transfers(id integer primary key);
		insert into accounts select value, 100, randomblob(200) from generate_series(1, 10000);`

	// Each transaction changes pages all over the file, and leaves the sum of the balances as it was.
	transfer = `pragma wal_autocheckpoint = 50; begin immediate; insert into transfers default values;
		update accounts set balance = balance - 1, filler = randomblob(200) where id % 500 = last_insert_rowid() % 500;
		update accounts set balance = balance + 1, filler = randomblob(200) where id % 500 = last_insert_rowid() * 7 % 500; commit;`
)

func TestADatabaseUnderLoadOutlivesItsNode(t *testing.T) {
	t.Parallel() // so that it waits for the tutorial, which needs both nodes
	sandbox.Need(t, "sqlite3")
	startS3(t)
	c := cluster.Get(t)
	shop, bank := c.Namespace(t, "shop"), c.Namespace(t, "bank")
	survivor, lost := c.Nodes[0], c.Nodes[1] // the first runs the controllers
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(shop.System().Try("", "logs", "--selector=app.kubernetes.io/name=stowage", "--prefix", "--ignore-errors"))
		}
	})
	shop.Kubectl("create", "namespace", "stowage")
	follow(shop, example(t, "printf "))
	poolText := strings.NewReplacer("https://s3.example", "http://"+s3Address, "every: 6h", "every: 20s").Replace(example(t, "name: safe"))
	install(shop, poolText+"csi: true\nsettings: {keepFree: 0}\n")
	shop.Apply(cluster.Claim("orders", "stowage-safe", "64Mi", ""))
	shop.Apply(withSQLite("orders", lost.Name, "orders", fmt.Sprintf(`%[1]s '%[2]s'; touch /data/ready; while :; do echo '%[3]s'; sleep 0.02; done | %[1]s`, sqlite, schema, transfer)))
	shop.AwaitRunning("orders")
	shop.Exec("orders", "until [ -e /data/ready ]; do sleep 1; done")
	transfers := func(pod string) int {
		count, err := strconv.Atoi(shop.Exec(pod, sqlite+" 'select count(*) from transfers'"))
		require.NoError(t, err)
		return count
	}
	requireSound := func(pod string, least int) {
		require.Equal(t, "ok\n10000|1000000", shop.Exec(pod, sqlite+" 'pragma integrity_check; select count(*), sum(balance) from accounts'"))
		require.GreaterOrEqual(t, transfers(pod), least)
	}

	// The schedule makes the repository and the first backup.
	pv := shop.Bound("orders")
	shop.AwaitOutput(`last_success_timestamp_seconds\{claim="shop/orders",pool="safe",volume="`+pv+`"\} [1-9]`, shop.MetricsOf(lost)...)
	committed := transfers("orders")
	require.Positive(t, committed)
	require.Regexp(t, `(?s)of claim shop/orders: .*a copy of one instant.*shop/orders +`+pv+` +safe +node2 +64Mi +snapshot.*as claim shop/orders-copy`,
		follow(shop, example(t, "kubectl stowage backup create")))
	require.Greater(t, transfers("orders"), committed, "it was under load throughout")
	follow(shop, example(t, "kubectl annotate"))
	log := shop.System().Kubectl("logs", shop.AgentOn(lost))
	require.Contains(t, log, "Made backup")
	require.NotContains(t, log, secretKey)

	lost.PowerOff(t)
	// With no node named, the commands must do without one that Kubernetes still takes for ready.
	recovery := example(t, "kubectl delete pod")
	killed := regexp.MustCompile(`(?m)^kubectl stowage (.*)`).ReplaceAllString(recovery, "! STOWAGE_FAULT=kill:volume-made stowage-kube-faults $1")
	follow(shop, killed)
	require.Equal(t, "Pending", shop.Get("pvc/orders", "{.status.phase}"))
	_, restore, _ := strings.Cut(recovery, "kubectl stowage")
	require.Contains(t, follow(shop, "kubectl stowage"+restore), "as claim shop/orders")
	shop.Apply(withSQLite("orders", survivor.Name, "orders", "sleep 1d"))
	shop.AwaitRunning("orders")
	requireSound("orders", committed)

	// Another namespace reaches the backups only by naming this one.
	in := func(ns cluster.Namespace, args ...string) (string, error) {
		return ns.Stowage(append(args, "-n", ns.Name, "--node="+survivor.Name, "--timeout=1m")...)
	}
	var listing struct{ Backups []struct{ ID, Claim string } }
	output, err := in(shop, "backup", "ls", "-o=json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal([]byte(output), &listing))
	output, err = in(bank, "backup", "ls")
	require.NoError(t, err)
	require.NotContains(t, output, "orders")
	_, err = in(bank, "restore", "loot", "--backup=orders", "--id="+listing.Backups[0].ID)
	require.ErrorContains(t, err, "claim bank/orders has no backup")
	interrupted := c.Command(harness.Program("stowage-kube-faults"), "restore", "audit", "--backup=shop/orders", "-n=bank", "--node="+survivor.Name, "--timeout=1m")
	interrupted.Env = append(interrupted.Env, "STOWAGE_FAULT=stop:claim-created")
	require.NoError(t, interrupted.Start())
	harness.AwaitStopped(t, interrupted.Process.Pid)
	require.NoError(t, errors.Join(interrupted.Process.Signal(unix.SIGINT), interrupted.Process.Signal(unix.SIGCONT)))
	require.Error(t, interrupted.Wait())
	bank.AwaitGone("pvc/audit")
	_, err = in(bank, "restore", "audit", "--backup=shop/orders", "--size=96Mi", "--class=stowage-safe-csi")
	require.NoError(t, err)
	require.Equal(t, "Bound 96Mi", bank.Get("pvc/audit", "{.status.phase} {.status.capacity.storage}"))
	require.Equal(t, "safe.stowage", bank.Get("pv/"+bank.Bound("audit"), "{.spec.csi.driver}"))
	output, err = in(bank, "backup", "create", "audit")
	require.NoError(t, err)
	require.Contains(t, output, "of claim bank/audit")

	bank.Kubectl("annotate", "pvc/audit", "stowage/backup=false")
	harness.Await(t, func() error {
		metrics := shop.Kubectl(shop.MetricsOf(survivor)...)
		if !regexp.MustCompile(`claim="shop/orders".* [1-9]`).MatchString(metrics) || strings.Contains(metrics, "bank/audit") || strings.Contains(metrics, "orders-copy") {
			return fmt.Errorf("the restored claim alone is to be backed up:\n%s", metrics)
		}
		return nil
	})
}
