package httpadapter

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/oncekey/oncekey"
)

const goldenAnswer = "\x01\x06\xc9\x01\x01\x02" +
	"\x03\x01\x04\x1f\x06X-A\x09\x021\x022\x06X-B\x02" +
	"\x01\x06Sum\x04\x04ok" + "{ }"

func TestStoredAnswerGolden(t *testing.T) {
	want := answer{
		status: 201, body: []byte("{ }"), firstWrite: 1, flushed: true, firstFlush: 2,
		header: []edit{
			{opSet, "Content-Type", []string{"application/json"}},
			{opAdd, "X-A", []string{"1", "2"}},
			{opDelete, "X-B", nil},
		},
		trailer: []edit{{opSet, "Sum", []string{"ok"}}},
	}
	if got := want.encode(); string(got) != goldenAnswer {
		t.Errorf("encoded as %q", got)
	}
	if got, err := decodeAnswer([]byte(goldenAnswer)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("decoded as %+v, %v", got, err)
	}
	if got := fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(commonTexts, "\n")))); got != "0715e4080b4bea43" {
		t.Errorf("commonTexts has changed: %s", got)
	}
}

func TestStoredAnswerIsSmall(t *testing.T) {
	a := answer{status: 201, body: make([]byte, 300), firstWrite: 300, header: []edit{{opSet, "Content-Type", []string{"application/json"}}}}
	if got := len(a.encode()); got != 309 {
		t.Errorf("%d bytes, want 309", got)
	}
}

func TestDamagedAnswerIsUnreadable(t *testing.T) {
	damaged := []string{"\x02" + goldenAnswer[1:], "\x01\x08\xc8\x01\x00\x00", "\x01\x00\x07\x00\x00", "\x01\x00\xc8\x01\xff\xff\xff\xff\x07"}
	for n := range len(goldenAnswer) - 1 {
		damaged = append(damaged, goldenAnswer[:n])
	}
	for _, stored := range damaged {
		if _, err := decodeAnswer([]byte(stored)); !errors.Is(err, oncekey.ErrUnreadable) {
			t.Errorf("%q: got %v", stored, err)
		}
	}
}

func FuzzDecodeAnswer(f *testing.F) {
	f.Add([]byte(goldenAnswer))
	f.Fuzz(func(t *testing.T, stored []byte) {
		a, err := decodeAnswer(stored)
		if err != nil {
			return
		}
		if again, err := decodeAnswer(a.encode()); err != nil || !bytes.Equal(again.encode(), a.encode()) {
			t.Fatalf("%q doesn't survive a round trip: %v", stored, err)
		}
	})
}
