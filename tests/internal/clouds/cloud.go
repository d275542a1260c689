// Package clouds stands in for storage services that are reached over HTTPS: real Cinder, govmomi's simulator, and
// simulators written here. The machines' side is always real, with a loop device or a mount for each volume in use.
package clouds

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"encoding/hex"
	"encoding/json"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

const (
	// pageSize is tiny, so that every list has pages.
	pageSize = 2

	// operationTime is how long a long-running operation runs.
	operationTime = 60 * time.Millisecond

	gibibyte = 1 << 30
)

// Cloud is one service, with its machines, behind HTTPS at harness.HostIP.
type Cloud struct {
	*Machines

	// Pool is a pool.yaml without its name, and Secret the text that proves who we are.
	Pool, Secret string

	// Immutable is true if disks can be neither grown nor tagged again.
	Immutable bool

	// Disks counts those whose names start so.
	Disks func(prefix string) int

	// AddDisk makes a disk of 1 GiB as somebody else would. It returns what a PV
	// calls the disk, and the disk's file.
	AddDisk func(name string) (existing, file string)

	// DestroyMachine deletes a virtual machine, with whatever that does to its disks.
	DestroyMachine func(name string)

	// The next four are set where the service has such a thing. Each function takes the start of a disk's name.

	// SetStatus makes the service report a status for the disk or, given none, the true one again.
	SetStatus func(prefix, status string)

	// BlockedStatus is one that can last, and in which a disk can be neither attached nor deleted.
	BlockedStatus string

	// BeginDetach starts a detach as somebody else would. It ends by itself, or when it is asked for again.
	BeginDetach func(prefix string)

	// Share attaches a disk to one more machine, as somebody else would.
	Share func(prefix, machine string)

	// Paged is true if lists of disks come in pages, and FailsChanges if the service heeds Faults.FailChange.
	Paged, FailsChanges bool

	url, caFile string

	// throttle turns a request away, and returns how long the client must now stay away.
	throttle func(http.ResponseWriter) time.Duration

	// mutex is held by each request, and guards the service's state too.
	mutex  sync.Mutex
	faults Faults
	tokens map[string]time.Time

	notBefore time.Time
	impatient int
}

// Faults are the failures that the service will simulate next. Each is cleared once it has happened.
type Faults struct {
	// Throttle turns this many creations away, and ThrottleAny this many requests for anything but an OAuth token.
	Throttle, ThrottleAny int

	// BreakPage answers every request for a page after the first with 500, until it is cleared.
	BreakPage bool

	// FailChange accepts a detach, a resize or a deletion, which then fails and changes nothing.
	FailChange bool

	// LoseCreateReply carries out a creation, and drops the connection.
	LoseCreateReply bool

	// FailLate accepts a creation or an attachment, which then fails.
	FailLate bool

	// ExpireTokens ends every session just after a creation is accepted.
	ExpireTokens bool

	// Down answers every request with 500, until it is cleared.
	Down bool

	// Hang answers no request, until it is cleared.
	Hang bool
}

// Inject replaces the faults.
func (c *Cloud) Inject(f Faults) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.faults = f
}

// RequireStruck fails if an injected fault has not happened yet, or if a client retried before Retry-After.
func (c *Cloud) RequireStruck(t testing.TB) {
	t.Helper()
	c.mutex.Lock()
	defer c.mutex.Unlock()
	require.Zero(t, c.faults)
	require.Zero(t, c.impatient)
}

func take(fault *bool) (struck bool) {
	struck, *fault = *fault, false
	return struck
}

// listen must be followed by serve.
func listen(t testing.TB, machines *Machines) (*Cloud, *httptest.Server) {
	harness.AddHostIP(t)
	dir := sandbox.Dir(t)
	c := &Cloud{Machines: machines, caFile: filepath.Join(dir, "crt"), tokens: map[string]time.Time{}, throttle: tooManyRequests}
	harness.Run(t, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-subj", "/CN=cloud",
		"-addext", "subjectAltName=IP:"+harness.HostIP, "-keyout", dir+"/key", "-out", c.caFile)
	certificate, err := tls.LoadX509KeyPair(c.caFile, dir+"/key")
	require.NoError(t, err)
	listener, err := net.Listen("tcp", harness.HostIP+":0")
	require.NoError(t, err)
	c.url = "https://" + listener.Addr().String()
	server := &httptest.Server{Listener: listener, TLS: &tls.Config{Certificates: []tls.Certificate{certificate}}, Config: &http.Server{ErrorLog: log.New(io.Discard, "", 0)}}
	t.Cleanup(server.Close)
	return c, server
}

// tooManyRequests follows RFC 6585.
func tooManyRequests(w http.ResponseWriter) time.Duration {
	w.Header().Set("Retry-After", "1")
	http.Error(w, "slow down", http.StatusTooManyRequests)
	return time.Second
}

var laterPage = regexp.MustCompile(`(pageToken|skiptoken|marker|pageLink)=[^&]`)

// serve puts the faults before a service. expire ends its sessions.
func (c *Cloud) serve(server *httptest.Server, service http.Handler, isCreate func(*http.Request, []byte) bool, expire func()) {
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		c.mutex.Lock()
		defer c.mutex.Unlock()
		if time.Now().Before(c.notBefore) {
			c.impatient++
		}
		switch creates := isCreate(r, body); {
		case c.faults.Down, c.faults.BreakPage && laterPage.MatchString(r.URL.RawQuery):
			http.Error(w, "down", http.StatusInternalServerError)
		case c.faults.Hang:
			c.unlocked(func() { <-r.Context().Done() })
		case c.faults.Throttle > 0 && creates:
			c.faults.Throttle--
			c.notBefore = time.Now().Add(c.throttle(w))
		case c.faults.ThrottleAny > 0 && !strings.HasSuffix(r.URL.Path, "/token"):
			c.faults.ThrottleAny--
			c.notBefore = time.Now().Add(c.throttle(w))
		case creates && take(&c.faults.LoseCreateReply):
			service.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		default:
			service.ServeHTTP(w, r)
			if creates && take(&c.faults.ExpireTokens) {
				expire()
			}
		}
	})
	server.StartTLS()
}

// later runs an operation's effect once it has had its time, and then closes the result.
func (c *Cloud) later(effect func()) <-chan struct{} {
	done := make(chan struct{})
	time.AfterFunc(operationTime, func() {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		effect()
		close(done)
	})
	return done
}

// unlocked lets other requests in while one waits.
func (c *Cloud) unlocked(wait func()) {
	c.mutex.Unlock()
	defer c.mutex.Lock()
	wait()
}

// issueToken returns one with its life in seconds. Where the client is told the
// life, it expires when it says: at once, if the fault is to come.
func (c *Cloud) issueToken() (token string, life int) {
	token, life = rand.Text(), 3600
	if c.faults.ExpireTokens {
		life = 2
	}
	c.tokens[token] = time.Now().Add(time.Duration(life) * time.Second)
	return token, life
}

func (c *Cloud) accepts(token string) bool { return time.Now().Before(c.tokens[token]) }

func (c *Cloud) forgetTokens() { clear(c.tokens) }

func (c *Cloud) writeFile(t testing.TB, name, text string) string {
	path := filepath.Join(filepath.Dir(c.caFile), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// object is a JSON object.
type object = map[string]any

func answer[Body any](w http.ResponseWriter, status int, body Body) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

func objectOf[Item any](item Item) (o object) {
	text, _ := json.Marshal(item)
	_ = json.Unmarshal(text, &o)
	return o
}

// decodeStrictly refuses a field that the specification does not have.
func decodeStrictly[Body any](r io.Reader) (body Body, err error) {
	decoder := json.NewDecoder(r)
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&body)
	return body, err
}

var uuidPattern = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// count returns how many items match, with the service at rest.
func count[Item any](c *Cloud, items map[string]Item, matches func(Item) bool) (n int) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for _, item := range items {
		if matches(item) {
			n++
		}
	}
	return n
}

// each runs op on the items that match, with the service at rest.
func each[Item any](c *Cloud, items map[string]Item, matches func(Item) bool, op func(Item)) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for _, item := range items {
		if matches(item) {
			op(item)
		}
	}
}

// page returns the names on the page that a token stands for, and the next token, if there is one.
// A token holds the page's first name, not a position, so a creation or a deletion between two requests shifts nothing.
func page[Item any](items map[string]Item, token string) (names []string, next string) {
	all := slices.Sorted(maps.Keys(items))
	first, _ := hex.DecodeString(token)
	start, _ := slices.BinarySearch(all, string(first))
	if start+pageSize < len(all) {
		next = hex.EncodeToString([]byte(all[start+pageSize]))
	}
	return all[start:min(start+pageSize, len(all))], next
}
