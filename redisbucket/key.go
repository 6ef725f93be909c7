package redisbucket

import (
	"crypto/sha256"
	"encoding/base64"
	"net/url"
)

const digestSize = 16

// A keyspace names the Redis keys of one store. Neither the escaped name nor the
// digest can contain a brace, so a cluster always hashes the whole key to find its slot.
type keyspace struct {
	prefix string
	salt   [sha256.Size]byte
}

func newKeyspace(name, secret string) keyspace {
	prefix := "tb:" + url.QueryEscape(name) + ":"
	return keyspace{prefix, sha256.Sum256([]byte(prefix + secret))}
}

// getRedisKey returns the Redis key of the bucket for a caller's key.
func (k *keyspace) getRedisKey(key string) string {
	buffer := make([]byte, 0, 128)
	digest := sha256.Sum256(append(append(buffer, k.salt[:]...), key...))
	return string(base64.RawURLEncoding.AppendEncode(append(buffer, k.prefix...), digest[:digestSize]))
}

// getAuxiliaryKey returns a key in the cluster slot of redisKey, which is its hash tag.
// It starts with the same prefix, so one ACL pattern covers both.
func getAuxiliaryKey(redisKey, suffix string) string {
	return redisKey[:len(redisKey)-base64.RawURLEncoding.EncodedLen(digestSize)] + "{" + redisKey + "}" + suffix
}
