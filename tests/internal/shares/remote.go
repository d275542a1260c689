package shares

import (
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

const remoteVariable = "SERVER_CONTROL"

// Evicter is a Server that can cut off the clients which have mounted a directory.
type Evicter interface {
	Server
	Evict(t testing.TB, path string)
}

// Expose lets a test in the guest control a server on the host. It returns an entry for the guest's environment.
func Expose(t testing.TB, s Server) string {
	t.Helper()
	mux := http.NewServeMux()
	for name, action := range map[string]func(testing.TB){"stop": s.Stop, "start": s.Start, "pause": s.Pause, "resume": s.Resume} {
		mux.HandleFunc("POST /"+name, func(http.ResponseWriter, *http.Request) { action(t) })
	}
	if evicter, ok := s.(Evicter); ok {
		mux.HandleFunc("POST /evict/{path...}", func(_ http.ResponseWriter, r *http.Request) { evicter.Evict(t, "/"+r.PathValue("path")) })
	}
	listener, err := net.Listen("tcp", harness.HostIP+":0")
	require.NoError(t, err)
	control := &httptest.Server{Listener: listener, Config: &http.Server{Handler: mux}}
	control.Start()
	t.Cleanup(control.Close)
	return remoteVariable + "=" + control.URL
}

// Remote returns, in the guest, the server that was given to Expose. Evict fails unless that has it.
func Remote() Evicter { return remote(os.Getenv(remoteVariable)) }

// remote is the URL at which the host listens.
type remote string

func (r remote) Stop(t testing.TB)   { r.ask(t, "stop") }
func (r remote) Start(t testing.TB)  { r.ask(t, "start") }
func (r remote) Pause(t testing.TB)  { r.ask(t, "pause") }
func (r remote) Resume(t testing.TB) { r.ask(t, "resume") }

func (r remote) Evict(t testing.TB, path string) { r.ask(t, "evict"+path) }

func (r remote) ask(t testing.TB, action string) {
	t.Helper()
	reply, err := http.Post(string(r)+"/"+action, "", nil)
	require.NoError(t, err)
	defer reply.Body.Close()
	require.Equal(t, http.StatusOK, reply.StatusCode)
}
