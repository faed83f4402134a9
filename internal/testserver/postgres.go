//go:build unix

package testserver

import (
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// Postgres starts a server that doesn't sync its disk, and returns its address.
// args are further command-line settings.
func Postgres(tb testing.TB, args ...string) (addr string) {
	tb.Helper()
	initdb := "initdb"
	if debian, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb"); len(debian) > 0 {
		initdb = debian[len(debian)-1]
	}
	initdb = Find(tb, initdb, "install PostgreSQL (Debian: apt-get install postgresql)")
	check := func(err error) {
		tb.Helper()
		if err != nil {
			tb.Fatal(err)
		}
	}
	// Not TempDir, whose parent only its owner may enter.
	dir, err := os.MkdirTemp("", "oncekey-postgres")
	check(err)
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })

	var owner *syscall.Credential
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		nobody, err := user.Lookup("nobody")
		check(err)
		uid, _ := strconv.Atoi(nobody.Uid)
		gid, _ := strconv.Atoi(nobody.Gid)
		check(os.Chown(dir, uid, gid))
		owner = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	}
	command := func(program string, args ...string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(filepath.Dir(initdb), program), append([]string{"-D", dir}, args...)...)
		cmd.Dir, cmd.SysProcAttr, cmd.Env = dir, &syscall.SysProcAttr{Credential: owner}, append(os.Environ(), "LC_ALL=C")
		return cmd
	}
	if out, err := command("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync").CombinedOutput(); err != nil {
		tb.Fatalf("initdb: %v\n%s", err, out)
	}

	addr = FreeAddr(tb)
	p := Start(tb, command("postgres", append([]string{"-h", "127.0.0.1", "-p", port(addr), "-k", "", "-F", "-N", "400"}, args...)...))
	tb.Cleanup(func() {
		_ = p.Signal(syscall.SIGQUIT) // unlike SIGKILL, it frees the shared memory
		<-p.exited
	})
	Eventually(tb, "PostgreSQL is ready", func() bool { return p.Exited() || strings.Contains(p.Log(), "ready to accept") })
	if p.Exited() {
		tb.Fatalf("PostgreSQL didn't start:\n%s", p.Log())
	}
	return addr
}

// PostgresURL is the URL of a test server's database.
func PostgresURL(addr string) string {
	return "postgres://postgres@" + addr + "/postgres?sslmode=disable"
}
