//go:build e2e

package model

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"text/tabwriter"
)

const allCalls verb = "all calls"

// tally counts what the episodes have checked.
type tally struct {
	mutex sync.Mutex

	// byVerb has a row for each verb. others has the faults, and what is not a call.
	byVerb map[verb]map[string]int
	others map[string]int
}

func newTally() *tally {
	t := &tally{byVerb: map[verb]map[string]int{allCalls: {}}, others: map[string]int{}}
	for _, row := range verbTable {
		t.byVerb[row.verb] = map[string]int{}
	}
	return t
}

// add returns how many of the operations are calls. It counts a fault only if that came before its call ended.
func (t *tally) add(batch []*operation) (calls int) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	for _, o := range batch {
		if o.verb == write {
			t.others["writes, which are not counted as calls"]++
			continue
		}
		calls++
		outcome := "refused"
		switch {
		case o.wasHit && (o.fault == killDriver || o.fault == killServer):
			outcome = "killed"
		case o.wasHit:
			outcome = "faulted"
		case o.code == success:
			outcome = "succeeded"
		}
		for _, column := range []string{"calls", string(o.frontEnd), outcome} {
			t.byVerb[o.verb][column]++
			t.byVerb[allCalls][column]++
		}
		if o.wasHit {
			t.others["fault: "+string(o.fault)]++
			t.others["faults and kills through "+string(o.frontEnd)]++
		}
		if (o.verb == importTar || o.verb == restore) && o.code == success && o.copy.madeOn != o.node {
			t.others[string(o.verb)+"s from the other node"]++
		}
	}
	return calls
}

func (t *tally) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	columns := []string{"calls", string(flexVolume), string(csi), string(command), "succeeded", "refused", "killed", "faulted"}
	fmt.Fprintf(table, "verb\t%s\n", strings.Join(columns, "\t"))
	for _, v := range slices.Sorted(maps.Keys(t.byVerb)) {
		if v == write {
			continue
		}
		fmt.Fprintf(table, "%s", v)
		for _, column := range columns {
			fmt.Fprintf(table, "\t%d", t.byVerb[v][column])
		}
		fmt.Fprintln(table)
	}
	_ = table.Flush() // it writes to memory
	for _, name := range slices.Sorted(maps.Keys(t.others)) {
		fmt.Fprintf(&text, "%s: %d\n", name, t.others[name])
	}
	return text.String()
}
