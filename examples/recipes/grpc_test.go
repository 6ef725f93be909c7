package recipes_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/examples/recipes"
)

var frozenClock = tokenbucket.WithClock(func() time.Time { return time.Unix(1e9, 0) })

func serveHealth(t *testing.T, store tokenbucket.Store, getKey recipes.KeyFunc, opts ...grpc.DialOption) healthpb.HealthClient {
	t.Helper()
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(recipes.UnaryInterceptor(store, getKey)),
		grpc.ChainStreamInterceptor(recipes.StreamInterceptor(store, getKey)),
	)
	healthpb.RegisterHealthServer(server, health.NewServer())
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)

	conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(),
		append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return healthpb.NewHealthClient(conn)
}

// callUnaryAndStream makes one unary call and opens one stream.
func callUnaryAndStream(t *testing.T, client healthpb.HealthClient) (outcomes [2]*status.Status, trailers [2]metadata.MD) {
	t.Helper()
	_, err := client.Check(t.Context(), &healthpb.HealthCheckRequest{}, grpc.Trailer(&trailers[0]))
	outcomes[0] = status.Convert(err)

	stream, err := client.Watch(t.Context(), &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	if _, err = stream.Recv(); err != nil {
		trailers[1] = stream.Trailer()
	}
	outcomes[1] = status.Convert(err)
	return outcomes, trailers
}

func TestGRPCRefusalSaysWhenToRetry(t *testing.T) {
	store := newStore("1/1500us burst 2", frozenClock)
	client := serveHealth(t, store, recipes.GetPeerKey)
	outcomes, _ := callUnaryAndStream(t, client)
	for _, outcome := range outcomes {
		assert.Equal(t, codes.OK, outcome.Code())
	}
	assert.Zero(t, tokenbucket.Must(store.Take(t.Context(), "127.0.0.1", 0)).Remaining)

	outcomes, trailers := callUnaryAndStream(t, client)
	for i, outcome := range outcomes {
		assert.Equal(t, codes.ResourceExhausted, outcome.Code())
		require.Len(t, outcome.Details(), 1)
		assert.InDelta(t, 1500*time.Microsecond, outcome.Details()[0].(*errdetails.RetryInfo).GetRetryDelay().AsDuration(), 4)
		assert.Equal(t, []string{"2"}, trailers[i].Get("grpc-retry-pushback-ms"))
	}
}

func TestGRPCBlockedClientIsToldNotToRetry(t *testing.T) {
	outcomes, trailers := callUnaryAndStream(t, serveHealth(t, newStore("0/s"), recipes.GetPeerKey))
	for i, outcome := range outcomes {
		assert.Equal(t, codes.ResourceExhausted, outcome.Code())
		assert.Empty(t, outcome.Details())
		assert.Equal(t, []string{"-1"}, trailers[i].Get("grpc-retry-pushback-ms"))
	}
}

func TestGRPCStoreFailureIsUnavailable(t *testing.T) {
	outcomes, _ := callUnaryAndStream(t, serveHealth(t, failingStore{}, recipes.GetPeerKey))
	for _, outcome := range outcomes {
		assert.Equal(t, codes.Unavailable, outcome.Code())
		assert.NotContains(t, outcome.Message(), "secret")
	}
}

// The client's own backoff is far too short, so only the pushback can make its one retry succeed.
func TestGRPCRetriesWaitForThePushback(t *testing.T) {
	client := serveHealth(t, newStore("1/100ms"), recipes.GetPeerKey, grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {
		"maxAttempts": 2, "initialBackoff": "0.001s", "maxBackoff": "0.001s", "backoffMultiplier": 1,
		"retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}`))
	for range 3 {
		_, err := client.Check(t.Context(), &healthpb.HealthCheckRequest{})
		require.NoError(t, err)
	}
}

func TestGRPCKeyFunctionChoosesTheBucket(t *testing.T) {
	store := newStore("5/day")
	callUnaryAndStream(t, serveHealth(t, store, func(_ context.Context, fullMethod string) string { return fullMethod }))
	for key, expected := range map[string]int{healthpb.Health_Check_FullMethodName: 4, healthpb.Health_Watch_FullMethodName: 4, "127.0.0.1": 5} {
		assert.Equal(t, expected, tokenbucket.Must(store.Take(t.Context(), key, 0)).Remaining, key)
	}
}

func TestGRPCCanceledCallIsNotAStoreFailure(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := recipes.UnaryInterceptor(failingStore{}, recipes.GetPeerKey)(ctx, nil, &grpc.UnaryServerInfo{}, nil)
	assert.Equal(t, codes.Canceled, status.Code(err))
}
