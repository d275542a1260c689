version: "2"
run:
  build-tags: [e2e, soak, faults, account, guest]
linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - exhaustive
    - forbidigo
    - gocognit
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    errcheck:
      exclude-functions:
        # A file that was written is synced, which reports what Close would.
        - (*os.File).Close
        - (io.ReadCloser).Close
        - golang.org/x/sys/unix.Close
        - fmt.Fprintf
        - fmt.Fprintln
    exhaustive:
      default-signifies-exhaustive: true
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: '\.Skip(f|Now)?$'
          msg: use sandbox.Need, which fails in CI
        - pattern: '\.FormatAndMoun[t]'
          msg: it can format live data
    gocognit:
      min-complexity: 30
    misspell:
      locale: UK
      mode: restricted
      ignore-rules: [flavor, flavors] # Photon's own term
    nolintlint:
      require-explanation: true
      require-specific: true
issues:
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [stowage]
