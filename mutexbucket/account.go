package mutexbucket

import (
	"math"
	"time"

	"github.com/tokenbucket-go/tokenbucket"
	"github.com/tokenbucket-go/tokenbucket/internal/bucketstate"
	"github.com/tokenbucket-go/tokenbucket/internal/waitqueue"
)

// An account is a Bucket as its queue sees it. Its methods implement [waitqueue.Account].
type account struct{ *Bucket }

func (a account) Borrow(n int, maxWait time.Duration) waitqueue.Loan {
	s := a.lockExact()
	defer a.mu.Unlock()
	loan := waitqueue.Loan{Outcome: bucketstate.Granted, Now: s.updatedAt, Burst: s.limit.Burst}
	if s.take(n) {
		return loan
	}
	if !s.isValidCount(n) {
		loan.Outcome = bucketstate.InvalidCount
		return loan
	}
	switch loan.Delay = s.getRefillTime(s.getDeficit(int64(n))); {
	case loan.Delay == tokenbucket.Never || s.level.isLess(s.toUnits(int64(n))):
		loan.Outcome = bucketstate.Exhausted
	case loan.Delay > maxWait:
		loan.Outcome = bucketstate.Insufficient
	default:
		s.subtractUnits(s.toUnits(int64(n)))
	}
	return loan
}

func (a account) Add(tokens int64) (charged int64) {
	s := a.lockExact()
	defer a.mu.Unlock()
	if tokens >= 0 {
		s.addUnits(s.toUnits(tokens))
		return 0
	}
	before := s.level
	s.subtractUnits(s.toUnits(-tokens))
	wholeTokens, _ := before.subtract(s.level).divide(s.unitsPerToken)
	return int64(wholeTokens)
}

func (a account) RefundLoan(tokens, due int64) {
	s := a.lockExact()
	defer a.mu.Unlock()
	if s.updatedAt < due || due == bucketstate.NoDueTime && s.level.isLess(s.zeroLevel) {
		s.addUnits(s.toUnits(tokens))
	}
}

func (a account) CapBalance(tokens int64, offset time.Duration) bucketstate.Outcome {
	s := a.lockExact()
	defer a.mu.Unlock()
	if s.isUnlimited || s.unitsPerNanosecond == 0 {
		return bucketstate.Exhausted
	}
	sumPositiveTerms := func(tokens int64, offset time.Duration) uint128 {
		return s.toUnits(max(tokens, 0)).add(multiply(uint64(max(offset, 0)), s.unitsPerNanosecond))
	}
	maxLevel := s.zeroLevel.add(sumPositiveTerms(tokens, offset)).subtract(sumPositiveTerms(-tokens, -offset))
	s.subtractUnits(s.level.subtract(maxLevel))
	return bucketstate.Granted
}

func (a account) Debt() int64 {
	s := a.lockExact()
	defer a.mu.Unlock()
	return int64(s.getDeficit(0).divideRoundingUp(s.unitsPerToken))
}

func (a account) TimeUntilDebt(owed int64) (time.Duration, waitqueue.LimitBounds) {
	s := a.lockExact()
	defer a.mu.Unlock()
	bounds := waitqueue.LimitBounds{Burst: int64(s.limit.Burst), MaxDebt: math.MaxInt64}
	if !s.isUnlimited {
		bounds.MaxDebt, bounds.FillTime = s.getMaxDebt(), s.getRefillTime(s.toUnits(bounds.Burst))
	}
	return s.getRefillTime(s.getDeficit(0).subtract(s.toUnits(owed))), bounds
}
