package pool

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"stowage/backends"
)

// Backup says where restic keeps a pool's backups, and for how long.
type Backup struct {
	// Repository may hold a password, so no message quotes it.
	Repository string

	// PasswordFile and EnvFile are names in the pool's credentials, or full paths. EnvFile may be empty.
	PasswordFile, EnvFile string

	// Every is the interval between the agent's scheduled backups, or zero if there are none.
	Every time.Duration

	Keep Keep
}

// Keep says how many backups of each volume to keep, as restic's --keep flags do: the last so many, and the newest of
// each of so many hours, days and so on. If all are zero, every backup is kept.
type Keep struct{ Last, Hourly, Daily, Weekly, Monthly, Yearly int }

func (p *Pool) readBackup(node *yaml.Node) error {
	if node == nil {
		return nil
	}
	section, err := readMapping(node, keys("repository", "passwordFile", "envFile", "every", "keep"))
	if err != nil {
		return err
	}
	for _, required := range []string{"repository", "passwordFile"} {
		if section[required] == nil {
			return fmt.Errorf("line %d: backup needs %s", node.Line, required)
		}
	}
	b := &Backup{}
	p.Backup = b
	return cmp.Or(
		section.scalar("repository", b.setRepository),
		section.scalar("passwordFile", credential(&b.PasswordFile)),
		section.scalar("envFile", credential(&b.EnvFile)),
		section.scalar("every", b.setEvery),
		b.Keep.read(section["keep"]),
	)
}

// setRepository refuses a relative path, because restic's working directory is the volume that it is reading.
func (b *Backup) setRepository(text string) error {
	kind, rest, _ := strings.Cut(text, ":")
	isRemote := rest != "" && slices.Contains([]string{"s3", "sftp", "rest", "b2", "azure", "gs", "swift", "rclone"}, kind)
	if !isRemote && !filepath.IsAbs(strings.TrimPrefix(text, "local:")) {
		return errors.New("it must be an absolute path, or start with restic's name for the storage, as in s3:https://HOST/BUCKET, sftp:USER@HOST:/PATH or rest:https://HOST/")
	}
	b.Repository = text
	return nil
}

// credential returns a setter for the name of a credentials file. Its error does not quote the value, in case the user
// has pasted the secret itself.
func credential(into *string) func(string) error {
	return func(text string) error {
		if !filepath.IsAbs(text) && (text == "" || text[0] == '.' || strings.Contains(text, "/")) {
			return errors.New("it must be the name of a file in the pool's credentials, or a full path")
		}
		*into = text
		return nil
	}
}

func (b *Backup) setEvery(text string) (err error) {
	const least = 10 * time.Second
	if b.Every, err = time.ParseDuration(text); err != nil || b.Every < least {
		return fmt.Errorf("%s must be %s or more, in hours, minutes or seconds, such as 30m, or 24h for a day", backends.Quote(text), least)
	}
	return nil
}

func (k *Keep) read(node *yaml.Node) error {
	names, counts := []string{"last", "hourly", "daily", "weekly", "monthly", "yearly"}, []*int{&k.Last, &k.Hourly, &k.Daily, &k.Weekly, &k.Monthly, &k.Yearly}
	if node != nil && node.Kind != yaml.MappingNode {
		return fmt.Errorf("line %d: keep takes counts, such as {last: 4, daily: 7}", node.Line)
	}
	section, err := readMapping(node, keys(names...))
	for i, name := range names {
		err = cmp.Or(err, section.scalar(name, func(text string) (err error) {
			if *counts[i], err = strconv.Atoi(text); err != nil || *counts[i] < 0 {
				return fmt.Errorf("%s must be a number of backups, such as 7", backends.Quote(text))
			}
			return nil
		}))
	}
	if err == nil && len(section) > 0 && *k == (Keep{}) {
		return fmt.Errorf("line %d: keep would keep nothing; raise a count, or remove it to keep every backup", node.Line)
	}
	return err
}
