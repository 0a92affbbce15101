"""Random programs, whose races are also found by searching their happens-before graph."""

import functools
import itertools
import random

import numpy as np

import ferrule
from ferrule import lang as T

BLOCKS, THREADS, STEPS, BYTES = 2, 96, 12, 16
READ, WRITE, READ_BYTE, WRITE_BYTE, ATOMIC, BLOCK_SYNC, WARP_SYNC, PAIR_SYNC, ARRIVE = range(1, 10)


@T.prim_func
def interpret(
    program: T.Buffer((BLOCKS, THREADS, STEPS, 2), "int32"), words: T.Buffer((BYTES // 4,), "int32")
):
    T.device_entry()
    block, thread = T.cta_id([BLOCKS]), T.thread_id([THREADS])
    narrow = words.view("int8")
    total = 0
    for step in range(STEPS):
        op, operand = program[block, thread, step, 0], program[block, thread, step, 1]
        # Each store changes what is there, so that none is excused.
        if op == READ:
            total += words[operand // 4]
        elif op == WRITE:
            words[operand // 4] = 0x01010101 * (8 * step + 4 * block + 1)
        elif op == READ_BYTE:
            total += narrow[operand]
        elif op == WRITE_BYTE:
            narrow[operand] = T.int8(8 * step + 4 * block + 2)
        elif op == ATOMIC:
            T.cuda.atomic_or(words.ptr_to([operand // 4]), 0)
        elif op == BLOCK_SYNC:
            T.cuda.cta_sync()
        elif op == WARP_SYNC:
            T.cuda.warp_sync(operand)
        elif op == PAIR_SYNC:
            T.ptx.bar.sync(operand, 64)
        elif op == ARRIVE:
            T.ptx.bar.arrive(operand, 64)


def random_program(rng):
    program = np.zeros((BLOCKS, THREADS, STEPS, 2), np.int32)
    cast = rng.sample([0, 1, 17, 32, 33, 64, 95], rng.randint(2, 4))
    for block, step in itertools.product(range(rng.choice([1, 1, 1, BLOCKS])), range(STEPS)):
        row, op = (
            program[block, :, step],
            rng.choice([*range(1, 10), READ, *[WARP_SYNC, ARRIVE] * 4]),
        )
        first, second = (slice(32 * w, 32 * w + 32) for w in rng.sample(range(3), 2))
        if op <= ATOMIC:
            is_store = op in (WRITE, WRITE_BYTE)
            for thread in rng.sample(cast, 1 if is_store else rng.randint(1, len(cast))):
                row[thread] = op, rng.randrange(BYTES)
        elif op == BLOCK_SYNC:
            row[:] = op, 0
        elif op == WARP_SYNC:
            lanes, mask = rng.choice([(32, -1), (16, 0xFFFF)])
            row[first][:lanes] = op, mask
        else:
            row[first], row[second] = (op, step + 1), (PAIR_SYNC, step + 1)
    return program


def has_race(program):
    accesses = []
    for block in range(BLOCKS):
        known = [frozenset()] * THREADS
        for step in range(STEPS):
            ops, operands = program[block, :, step].T
            arrivals = np.flatnonzero(ops > ATOMIC)
            pooled = frozenset().union(*(known[thread] for thread in arrivals))
            for thread in arrivals[ops[arrivals] != ARRIVE]:
                known[thread] = pooled
            for thread in np.flatnonzero((ops > 0) & (ops <= ATOMIC)):
                op, at = ops[thread], operands[thread]
                touched = {at} if op in (READ_BYTE, WRITE_BYTE) else {at & ~3 | k for k in range(4)}
                for number, (other, theirs) in enumerate(accesses):
                    is_harmless = {op, other} <= {READ, READ_BYTE} or op == other == ATOMIC
                    if touched & theirs and not is_harmless and number not in known[thread]:
                        return True
                known[thread] |= {len(accesses)}
                accesses.append((op, touched))
    return False


@functools.cache
def checked():
    return ferrule.compile(interpret, check=True)


def is_reported(program):
    try:
        checked()(program, np.zeros(BYTES // 4, np.int32))
    except ferrule.ExecutionError as error:
        return ": data race: " in str(error) or error
    return False


def test_the_verdicts_are_those_of_the_graph():
    rng, verdicts = random.Random(0), []
    for _ in range(1500):
        program = random_program(rng)
        verdicts.append(has_race(program))
        assert is_reported(program) == verdicts[-1]
    assert 300 < sum(verdicts) < 1200
