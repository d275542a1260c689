package lvm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// overrides take the place of these settings of lvm.conf, for Stowage's commands alone.
//
// lvm makes its own device files, and does not wait for udev. There may be no udev, and from
// the agent's container its answer, which is a System V semaphore, would never arrive.
// The other settings keep the reports in the form that is read here.
const overrides = `activation/udev_sync=0 activation/udev_rules=0 log/command_names=0 log/prefix="" report/list_item_separator="," `

// quietly stops a warning about each of the files that a tool inherits from the driver.
var quietly = []string{"LVM_SUPPRESS_FD_WARNINGS=1"}

// change runs a command that alters the group or a device. It is never killed, since
// lvm suspends a device for some changes, and nothing else would resume it.
func (b *backend) change(ctx context.Context, verb string, args ...string) error {
	return b.changeWith(ctx, "", verb, args...)
}

// changeWith is change with further settings of lvm.conf.
func (b *backend) changeWith(ctx context.Context, settings, verb string, args ...string) error {
	program, err := host.ToolPath("lvm")
	if err != nil {
		return err
	}
	filter, err := nestedFilter(ctx)
	if err != nil {
		return err
	}
	// lvm closes the files that it inherits, the volume's lock among them. The
	// shell keeps them until lvm has ended, even if the driver is killed.
	args = append([]string{"-c", `"$0" "$@"; exit`, program, verb, "--config", overrides + filter + settings}, args...)
	_, err = host.Command{Name: "sh", Args: args, Env: quietly, MustFinish: true}.Run(ctx)
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return fmt.Errorf("lvm %s did not finish: %w", verb, ctx.Err())
	}
	said := strings.TrimPrefix(err.Error(), "sh ")
	return failureOf(said).Errorf("lvm %s %s", verb, said)
}

// failureOf goes by lvm's words, since its exit status is 5 for every failure.
func failureOf(said string) backends.Failure {
	has := func(words string) bool { return strings.Contains(strings.ToLower(said), words) }
	switch {
	case has("insufficient "), has("exceeds maximum metadata size"), has("reached threshold"):
		return backends.ErrNoSpace
	case has(" in use"), has("is used by another device"):
		return backends.ErrInUse
	}
	return backends.ErrUnavailable
}

// row is one line of a report, in which every value is text.
type row map[string]string

func (r row) bytes(field string) int64 {
	n, _ := strconv.ParseInt(r[field], 10, 64) // empty where it does not apply
	return n
}

func (r row) list(field string) []string { return strings.Split(r[field], ",") }

// report runs a reporting command, and returns its rows by their kind, such as "vg" or "lv".
func (b *backend) report(ctx context.Context, verb string, args ...string) (map[string][]row, error) {
	filter, err := nestedFilter(ctx)
	if err != nil {
		return nil, err
	}
	rows, err := runReport(ctx, filter, verb, args...)
	if err != nil && ctx.Err() == nil {
		return nil, backends.ErrUnavailable.Errorf("cannot read volume group %q: %w; attach its disks or create it, and see that `vgs %[1]s` works", b.group, err)
	}
	return rows, err
}

func runReport(ctx context.Context, settings, verb string, args ...string) (map[string][]row, error) {
	args = append([]string{verb, "--config", overrides + settings, "--reportformat", "json", "--units", "b", "--nosuffix", "--binary"}, args...)
	output, err := host.Command{Name: "lvm", Args: args, Env: quietly}.Run(ctx)
	if err != nil {
		// A command that fails still prints an empty report, which would bury its complaint.
		said := err.Error()
		if end := strings.LastIndex(said, "}"); end >= 0 && end < len(said)-1 {
			return nil, errors.New("lvm says:" + said[end+1:])
		}
		return nil, err
	}
	var document struct{ Report []map[string][]row }
	if err := json.Unmarshal(output, &document); err != nil || len(document.Report) != 1 {
		return nil, fmt.Errorf("lvm %s printed %s, and not one report", verb, backends.Quote(string(output)))
	}
	return document.Report[0], nil
}

// loopsOnDevices returns the loop devices that show another device: those that the
// engine and the kubelet put on top of raw block volumes. It goes by names, so as to open nothing.
func loopsOnDevices() (loops []string) {
	for device, file := range host.LoopFiles {
		if namesDevice(file) {
			loops = append(loops, device)
		}
	}
	return loops
}

// namesDevice reports whether a path from [host.LoopFiles] is a block device's, whichever container's mount it starts with.
func namesDevice(file string) bool {
	dir, name := filepath.Split(file)
	return strings.HasPrefix(dir, "/dev/") && !strings.HasPrefix(dir, "/dev/shm/") ||
		strings.HasSuffix(dir, "/dev/") && host.MayExist("/sys/class/block/"+name) ||
		strings.HasSuffix(dir, "/dev/mapper/") ||
		strings.Contains(dir, "/volumeDevices/")
}

// nestedFilter returns a setting that hides those loop devices from lvm, which skips
// logical volumes by itself. A pod may keep a volume group in its raw block volume, as a
// virtual machine does, and if that had the name of ours, lvm would refuse both.
func nestedFilter(ctx context.Context) (string, error) {
	var patterns []string
	for _, loop := range loopsOnDevices() {
		patterns = append(patterns, `"r|^`+loop+`$|"`)
	}
	if len(patterns) == 0 {
		return "", nil
	}
	// The setting replaces the node's own, so that is added. lvmconfig fails if there is none.
	const notSet = 5
	own, err := host.Command{Name: "lvm", Args: []string{"lvmconfig", "devices/global_filter"}, Env: quietly}.Run(ctx)
	if err != nil && host.ExitStatus(err) != notSet {
		return "", err
	}
	if list, isSet := strings.CutPrefix(strings.TrimSpace(string(own)), "global_filter="); isSet {
		patterns = append(patterns, strings.TrimSuffix(strings.TrimPrefix(list, "["), "]"))
	}
	patterns = slices.DeleteFunc(patterns, func(list string) bool { return list == "" })
	return "devices/global_filter=[" + strings.Join(patterns, ",") + "] ", nil
}

func sizeArgument(bytes int64) string { return strconv.FormatInt(bytes, 10) + "b" }
