package result

import (
	"bytes"
	"errors"
	"hash/maphash"
	"io"
	"math"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

// numbers sums up a document's non-zero numbers, whatever their order and width.
type numbers uint64

var seed = maphash.MakeSeed()

// survey walks a document without trusting a declared length. Once it has
// passed, decoding allocates in proportion to len(b).
func survey(dec *msgpack.Decoder, b []byte) (numbers, error) {
	r := bytes.NewReader(b)
	dec.Reset(r)
	sum, err := surveyValue(dec, r, 0)
	if err == nil && r.Len() > 0 {
		err = errors.New("bytes follow the value")
	}
	return sum, err
}

func surveyValue(dec *msgpack.Decoder, r *bytes.Reader, depth int) (sum numbers, err error) {
	c, err := dec.PeekCode()
	members, length := 0, 0
	switch {
	case err != nil:
	case depth > maxDepth:
		err = errTooDeep
	case msgpcode.IsFixedMap(c), c == msgpcode.Map16, c == msgpcode.Map32:
		members, err = dec.DecodeMapLen()
		members *= 2
	case msgpcode.IsFixedArray(c), c == msgpcode.Array16, c == msgpcode.Array32:
		members, err = dec.DecodeArrayLen()
	case c >= msgpcode.Uint8 && c <= msgpcode.Uint64:
		n, err := dec.DecodeUint64()
		return integer(false, n), err
	case msgpcode.IsFixedNum(c), c >= msgpcode.Int8 && c <= msgpcode.Int64:
		n, err := dec.DecodeInt64()
		return integer(n < 0, uint64(n)), err
	case c == msgpcode.Float, c == msgpcode.Double:
		f, err := dec.DecodeFloat64()
		if f == math.Trunc(f) && math.Abs(f) < math.MaxInt64 {
			return integer(f < 0, uint64(int64(f))), err
		}
		return numbers(maphash.Comparable(seed, math.Float64bits(f))), err
	case msgpcode.IsString(c), msgpcode.IsBin(c):
		length, err = dec.DecodeBytesLen()
	case msgpcode.IsExt(c):
		_, length, err = dec.DecodeExtHeader()
	default:
		err = dec.Skip()
	}
	// Skip would grow its buffer towards the declared length.
	if length < 0 || length > r.Len() {
		return 0, io.ErrUnexpectedEOF
	}
	_, _ = r.Seek(int64(length), io.SeekCurrent)
	for ; members > 0 && err == nil; members-- {
		var member numbers
		member, err = surveyValue(dec, r, depth+1)
		sum += member
	}
	return sum, err
}

func integer(negative bool, bits uint64) numbers {
	if bits == 0 {
		return 0
	}
	type signed struct {
		negative bool
		bits     uint64
	}
	return numbers(maphash.Comparable(seed, signed{negative, bits}))
}
