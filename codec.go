package oncekey

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"

	"github.com/klauspost/compress/zstd"
)

const (
	encryptionKeySize = 32
	// compressFrom is about where a record outgrows Redis's 384-byte allocation.
	compressFrom = 330
	zstdWindow   = 1 << 20
)

// codec compresses and seals results.
type codec struct {
	maxResult  int
	maxData    int
	keys       [][]byte
	compressor func() (*zstd.Encoder, error)
	expander   func() (*zstd.Decoder, error)
}

func newCodec(maxResult, maxData int, keys [][]byte) *codec {
	c := &codec{maxResult: maxResult, maxData: maxData}
	for _, key := range keys {
		c.keys = append(c.keys, bytes.Clone(key))
	}
	c.compressor = sync.OnceValues(func() (*zstd.Encoder, error) {
		return zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
			zstd.WithWindowSize(zstdWindow), zstd.WithAllLitEntropyCompression(true))
	})
	c.expander = sync.OnceValues(func() (*zstd.Decoder, error) {
		// Lowering MaxResultBytes must not make stored records unreadable.
		return zstd.NewReader(nil, zstd.WithDecoderMaxMemory(uint64(max(maxResult, defaultMaxResult))), zstd.WithDecoderConcurrency(0))
	})
	return c
}

// encodeResult returns the Data of a record with e's payload as its result.
func (c *codec) encodeResult(e envelope) ([]byte, error) {
	if len(e.payload) >= compressFrom {
		z, err := c.compressor()
		if err != nil {
			return nil, err
		}
		if small := z.EncodeAll(e.payload, nil); len(small) < len(e.payload) {
			e.payload, e.kind = small, e.kind|flagCompressed
		}
	}
	if len(c.keys) > 0 {
		e.kind |= flagSealed
		gcm, err := recordCipher(c.keys[0], e)
		if err != nil {
			return nil, err
		}
		e.payload = gcm.Seal(nil, nil, e.payload, e.appendHeader(nil))
	}
	data := e.encode()
	if len(data) > c.maxData {
		return nil, fmt.Errorf("the record has %d bytes; the engine's limit is %d", len(data), c.maxData)
	}
	return data, nil
}

// result returns the msgpack in a completed record.
func (c *codec) result(e envelope) (b []byte, err error) {
	if e.kind == kindNoResult {
		return nil, ErrResultNotStored
	}
	if e.kind&^(flagCompressed|flagSealed) != kindResult {
		return nil, unreadable(fmt.Errorf("it is of the unknown kind %#x", byte(e.kind)))
	}
	b = e.payload
	if e.kind&flagSealed != 0 {
		b, err = c.unseal(e)
	}
	if err == nil && e.kind&flagCompressed != 0 {
		b, err = c.expand(b)
	}
	if err != nil {
		return nil, unreadable(err)
	}
	return b, nil
}

func (c *codec) expand(b []byte) ([]byte, error) {
	z, err := c.expander()
	if err != nil {
		return nil, err
	}
	if b, err = z.DecodeAll(b, nil); errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return nil, fmt.Errorf("it expands beyond Options.MaxResultBytes: %w", err)
	}
	return b, err
}

func (c *codec) unseal(e envelope) ([]byte, error) {
	for _, key := range c.keys {
		gcm, err := recordCipher(key, e)
		if err != nil {
			return nil, err
		}
		if b, err := gcm.Open(nil, nil, e.payload, e.appendHeader(nil)); err == nil {
			return b, nil
		}
	}
	return nil, errors.New("it is sealed, and none of Options.EncryptionKeys opens it")
}

// recordCipher derives a key for this record alone. That binds the result to its
// scope and key, and lifts GCM's limit of 2^32 messages under one key.
func recordCipher(key []byte, e envelope) (cipher.AEAD, error) {
	derived, err := hkdf.Expand(sha256.New, key, string(e.appendOwner([]byte("oncekey result"))), encryptionKeySize)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(derived)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}
