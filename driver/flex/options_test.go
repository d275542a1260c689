package flex

import (
	"encoding/base64"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"stowage/backends"
	"stowage/driver/engine"
)

var testKind = backends.Kind{Name: "test", Block: true, Options: backends.Options{
	backends.FSTypeOption,
	{Name: "server", Scope: backends.PoolScope},
	{Name: "diskID", Scope: backends.ClassScope},
	backends.SameAs("url", "server"),
}}

func parse(text string) (engine.Request, error) {
	object, err := decodeObject(text)
	if err != nil {
		return engine.Request{}, err
	}
	return parseRequest(object, testKind, backends.Values{"server": "ours"})
}

func encode(object map[string]string) string {
	text, _ := json.Marshal(object)
	return string(text)
}

func TestTheFirstSizePresentWins(t *testing.T) {
	for text, want := range map[string]int64{
		`{"size": "4Gi", "requestGiB": 3, "requestMiB": "2", "requestBytes": 1}`: 1,
		`{"size": "4Gi", "requestGiB": 3, "REQUESTMIB": "2"}`:                    2 << 20,
		`{"size": "4Gi", "requestGiB": 1.5}`:                                     3 << 29,
		`{"size": 4e9}`:                                                          4e9,
	} {
		r, err := parse(text)
		require.NoError(t, err)
		require.Equal(t, want, r.Size, text)
	}
}

func TestRefusedOptions(t *testing.T) {
	for text, cause := range map[string]string{
		`{"size": "1Gi", "size": "2Gi"}`:                      "twice",
		`{"size": "1Gi", "Size": "2Gi"}`:                      "twice",
		`{"size": null}`:                                      "a string, a number or a boolean",
		`{"size": {"a": 1}}`:                                  "a string, a number or a boolean",
		`{"ſize": "1Gi"}`:                                     `"\u017fize"`,
		`{"requestGiB": "1Gi"}`:                               "plain number",
		`{"requestGiB": 9999999999}`:                          "limit",
		`{"readOnly": "maybe"}`:                               "neither true nor false",
		`{"kubernetes.io/readwrite": "RO"}`:                   "rw or ro",
		`{"kubernetes.io/fsType": "xfs", "fsType": "ext4"}`:   "remove one",
		`{"url": "x"}`:                                        "the setting server",
		`{"kubernetes.io/pod.namespace": "a", "url": "x"}`:    "may not set url",
		`{"server": "x"}`:                                     "pool.yaml",
		`{"kubernetes.io/pod.namespace": "a", "diskID": "1"}`: "may not set diskID",
	} {
		_, err := parse(text)
		require.ErrorContains(t, err, cause, text)
	}
	_, err := parse(`{"kubernetes.io/pod.namespace": "a", "kubernetes.io/pvOrVolumeName": "pv.1", "diskID": "1", "url": "ours"}`)
	require.NoError(t, err)
}

func TestAnyObjectOfStringsDecodesAsItWasWritten(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.MapOf(rapid.String(), rapid.String()).Draw(t, "object")
		text := encode(want)
		got, err := decodeObject(text)
		require.NoError(t, err)
		require.Equal(t, want, got)
		_, err = decodeObject(text[:rapid.IntRange(0, len(text)-1).Draw(t, "cut")])
		require.ErrorIs(t, err, backends.ErrInvalid)
	})
}

func TestNoOptionOfAPodChangesWhoItIs(t *testing.T) {
	fromKubelet := map[string]string{NameKey: "data", podNamespaceKey: "shop", podUIDKey: "u1", readWriteKey: "ro"}
	lookalikes := strings.NewReplacer("s", "ſ", "k", "K")
	rapid.Check(t, func(t *rapid.T) {
		key := rapid.SampledFrom(append(slices.Sorted(maps.Keys(fromKubelet)), "name", "namespace", "readOnly")).Draw(t, "key")
		at := rapid.IntRange(0, len(key)-1).Draw(t, "at")
		disguise := rapid.SampledFrom([]func(string) string{strings.ToUpper, lookalikes.Replace}).Draw(t, "disguise")
		object := map[string]string{key[:at] + disguise(key[at:at+1]) + key[at+1:]: rapid.SampledFrom([]string{"bank", "false", "rw"}).Draw(t, "value")}
		maps.Copy(object, fromKubelet)
		if r, err := parse(encode(object)); err == nil {
			require.Equal(t, &engine.Pod{Namespace: "shop", UID: "u1"}, r.Pod)
			require.Equal(t, "data", r.Name)
			require.True(t, r.ReadOnly)
		}
	})
}

func TestSecretsArriveUnchangedButForAFinalNewline(t *testing.T) {
	for sent, want := range map[string]string{`a,b$c!d "e'f\g`: `a,b$c!d "e'f\g`, "key\n": "key", " key\n\n": " key\n", "\x00\xff": "\x00\xff"} {
		secrets, err := parseSecrets(map[string]string{secretPrefix + "k": base64.StdEncoding.EncodeToString([]byte(sent))})
		require.NoError(t, err)
		require.Equal(t, want, string(secrets["k"]))
	}
}

func FuzzOptions(f *testing.F) {
	f.Add(`{"kubernetes.io/pod.namespace": "a", "kuberneteſ.io/pod.namespace": "b"}`)
	f.Add(`{"name": "data", "size": "1e9", "readOnly": true, "fsType": "XFS"}`)
	f.Add(`{"requestMiB": -1.5e3} []`)
	f.Fuzz(func(t *testing.T, text string) {
		r, err := parse(text)
		if err != nil {
			require.Contains(t, []Code{Invalid, Denied}, FailureOf(err).Code)
			require.Less(t, len(err.Error()), 1000)
			return
		}
		var reference map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(text), &reference))
		_, isPod := reference[podNamespaceKey]
		require.Equal(t, isPod, r.Pod != nil)
		require.True(t, r.Size >= 0 && r.Size <= backends.MaxSize)
		require.Contains(t, []string{"", "ext4", "xfs"}, r.FSType)
	})
}
