package recipes

import (
	"context"
	"net/netip"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/httplimit"
)

// A KeyFunc returns the bucket key of a call to fullMethod, such as [GetPeerKey] or
// an account that an earlier interceptor authenticated.
type KeyFunc func(ctx context.Context, fullMethod string) string

// UnaryInterceptor charges each call to the bucket that getKey returns.
func UnaryInterceptor(store tokenbucket.Store, getKey KeyFunc) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		if err := takeToken(ctx, store, getKey(ctx, info.FullMethod)); err != nil {
			return nil, err
		}
		return handler(ctx, request)
	}
}

// StreamInterceptor charges the opening of each stream to the bucket that getKey returns.
func StreamInterceptor(store tokenbucket.Store, getKey KeyFunc) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if err := takeToken(stream.Context(), store, getKey(stream.Context(), info.FullMethod)); err != nil {
			return err
		}
		return handler(server, stream)
	}
}

func takeToken(ctx context.Context, store tokenbucket.Store, key string) error {
	decision, err := store.Take(ctx, key, 1)
	if err != nil && ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err() // the call ended, which is not a store failure
	}
	if err != nil {
		return status.Error(codes.Unavailable, "the rate limiter is unavailable")
	}
	if decision.Allowed {
		return nil
	}

	// Applications read RetryInfo. gRPC's own retries read only the trailer, where -1 means never.
	refusal, pushback := status.New(codes.ResourceExhausted, "the rate limit is exceeded"), int64(-1)
	if wait := decision.RetryAfter; wait != tokenbucket.Never {
		pushback = int64((wait-1)/time.Millisecond) + 1
		if detailed, err := refusal.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(wait)}); err == nil {
			refusal = detailed
		}
	}
	_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", strconv.FormatInt(pushback, 10)))
	return refusal.Err()
}

// GetPeerKey is a [KeyFunc] that returns the key that the HTTP middleware gives the peer's address.
func GetPeerKey(ctx context.Context, _ string) string {
	if p, ok := peer.FromContext(ctx); ok {
		if addr, err := netip.ParseAddrPort(p.Addr.String()); err == nil {
			return httplimit.GroupAddr(addr.Addr(), httplimit.DefaultIPv6Bits).String()
		}
	}
	return "local"
}
