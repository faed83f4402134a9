package memory_test

import (
	"context"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/backend"
	"github.com/oncekey/oncekey/backend/backendtest"
	"github.com/oncekey/oncekey/backend/memory"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestContract(t *testing.T) {
	b := memory.New()
	backendtest.Run(t, func(*testing.T) backend.Backend { return b })
}

func heapInUse() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestExpiredEntriesGiveTheirMemoryBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, err := oncekey.New(memory.New(), oncekey.Options{TTL: time.Minute})
		if err != nil {
			t.Fatal(err)
		}
		defer s.Close()
		before := heapInUse()
		for i := range 30000 {
			_, err := oncekey.Do(t.Context(), s, oncekey.Request{Key: strconv.Itoa(i)}, func(context.Context) (int, error) { return i, nil })
			if err != nil {
				t.Fatal(err)
			}
		}
		full := heapInUse() - before
		time.Sleep(time.Minute + time.Second)
		if left := heapInUse() - before; left > full/20 {
			t.Errorf("%d of %d bytes are still in use", left, full)
		}
	})
}
