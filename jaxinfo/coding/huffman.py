"""Binary prefix codes. They are built and applied on the host."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxinfo._core import constraints
from jaxinfo._core.arrays import Numbers, as_float, compute_dtype, is_traced, read_numbers
from jaxinfo._core.checks import broadcast_batches
from jaxinfo._core.deferred_checks import defer_checks
from jaxinfo._core.tables.labels import check_broadcast_labels, get_axis_labels
from jaxinfo.distributions.base import Distribution, PerBatch
from jaxinfo.distributions.classes import Classes
from jaxinfo.measures.operands import Operand, as_operand, evaluate_measure


@dataclass(frozen=True)
class Code:
    """A prefix code: `codewords` maps each symbol to a string of "0" and "1".

    Example:
        >>> code = ji.coding.Code({"a": "0", "b": "10", "c": "11"})
        >>> print(code.encode("cab"), code.decode("11010"))
        11010 ['c', 'a', 'b']
    """

    codewords: Mapping[Hashable, str]

    def __post_init__(self) -> None:
        words = sorted(self.codewords.values())
        if not words or any(not word or word.strip("01") for word in words):
            raise ValueError('`codewords` must be non-empty strings of "0" and "1".')
        for word, next_word in pairwise(words):
            if next_word.startswith(word):
                raise ValueError(
                    f"`codewords` is not a prefix code: {word!r} is a prefix of {next_word!r}."
                )

    @property
    def lengths(self) -> Int[np.ndarray, " symbols"]:
        """The length of each symbol's codeword, in the order of `codewords`."""
        return np.array([len(word) for word in self.codewords.values()])

    def encode(self, symbols: Iterable[Hashable]) -> str:
        """Concatenate the codewords of `symbols`. An unknown symbol raises `ValueError`."""
        items = symbols.tolist() if hasattr(symbols, "tolist") else symbols
        try:
            return "".join(self.codewords[symbol] for symbol in items)
        except KeyError as error:
            raise ValueError(f"`symbols` contains {error}, which has no codeword.") from None
        except TypeError:
            raise TypeError("`symbols` must be one flat sequence of symbols.") from None

    def decode(self, bits: str) -> list[Any]:
        """Invert `encode`. An invalid or incomplete codeword raises `ValueError`."""
        if not isinstance(bits, str):
            raise TypeError('`bits` must be a string of "0" and "1", as `encode` returns.')
        symbol_by_word = {word: symbol for symbol, word in self.codewords.items()}
        symbols, start, max_length = [], 0, self.lengths.max()
        for end in range(1, len(bits) + 1):
            if (word := bits[start:end]) in symbol_by_word:
                symbols.append(symbol_by_word[word])
                start = end
            elif len(word) == max_length:
                break
        if start < len(bits):
            raise ValueError(f"`bits` has no complete codeword at position {start}.")
        return symbols


def huffman_code(p: Operand | Mapping[Hashable, float]) -> Code:
    """The prefix code of minimum expected length, which is within 1 bit of the entropy.

    Args:
        p: one distribution over symbols 0, 1, ..., or a dict or Series from symbols to their
            probabilities. A dict may contain integer counts, as a `Counter` does. Every symbol
            gets a codeword, even at probability 0.

    Returns:
        The canonical Huffman `Code`.

    Raises:
        ValueError: if `p` is batched or traced, or has a NaN or a repeated symbol.

    Example:
        >>> ji.coding.huffman_code({"a": 0.5, "b": 0.25, "c": 0.25}).codewords
        {'a': '0', 'b': '10', 'c': '11'}
    """
    symbols, operand = _split_symbols(p)
    d = as_operand(operand, "p")
    if not isinstance(d, Classes) or d.batch_shape or is_traced(d):
        raise ValueError("`p` must be one distribution over symbols, with no batch and no trace.")
    exact = d.class_probs() if isinstance(operand, Distribution) else read_numbers(operand, "p")
    probs = np.asarray(exact, np.float64)
    if np.isnan(probs).any():
        raise ValueError("`p` has a missing value.")
    words = _make_canonical_codewords(_compute_huffman_lengths(probs))
    return Code(dict(zip(symbols or range(len(probs)), words, strict=True)))


def _split_symbols(p: Any) -> tuple[list[Hashable] | None, Operand]:
    if isinstance(p, Mapping):
        weights = read_numbers(list(p.values()), "p")
        are_counts = weights.dtype.kind in "iu" and not is_traced(weights) and weights.sum() > 0
        return list(p), weights / weights.sum() if are_counts else weights
    if (labels := get_axis_labels(p, -1)) is None:
        return None, p
    if len(set(labels)) < len(labels):
        raise ValueError("`p` names a symbol twice.")
    return list(labels), p


def _compute_huffman_lengths(probs: Float[np.ndarray, " symbols"]) -> Int[np.ndarray, " symbols"]:
    """Van Leeuwen's two queues: merged weights arise in order, so they need no heap."""
    symbol_count, order = len(probs), probs.argsort(kind="stable")
    # The sorted leaves, a sentinel, and then the merged nodes.
    weights = probs[order].tolist() + [np.inf] * (symbol_count + 1)
    parents = [0] * (2 * symbol_count)
    leaf, merged = 0, symbol_count + 1
    for node in range(symbol_count + 1, 2 * symbol_count):
        total = 0.0
        for _ in range(2):
            # Among equal weights the leaf goes first, which minimizes the maximum length.
            if weights[leaf] <= weights[merged]:
                child, leaf = leaf, leaf + 1
            else:
                child, merged = merged, merged + 1
            parents[child], total = node, total + weights[child]
        weights[node] = total
    depths = [0] * (2 * symbol_count)
    for node in reversed(range(2 * symbol_count - 1)):
        depths[node] = depths[parents[node]] + 1
    return np.array(depths[:symbol_count])[order.argsort()]


def _make_canonical_codewords(lengths: Int[np.ndarray, " symbols"]) -> list[str]:
    """Assign consecutive binary numbers, from the shortest codeword to the longest."""
    words, first = np.empty(len(lengths), object), 1  # a leading 1 keeps the zeros after it
    for length, word_count in enumerate(np.bincount(lengths).tolist()):
        words[lengths == length] = [bin(value)[3:] for value in range(first, first + word_count)]
        first = 2 * (first + word_count)
    return words.tolist()


@defer_checks
def expected_length(code: Code | Numbers, p: Operand | Mapping[Hashable, float]) -> PerBatch:
    """Σ p(s)·length(s), in bits per symbol.

    Args:
        code: a `Code`, or the lengths of its codewords, of shape `(*batch, symbols)`.
        p: the probabilities of the same symbols. A dict or Series is matched by name, and
            anything else by position.

    Returns:
        An array of the broadcast batch shape.

    Raises:
        ValueError: if `p` is not a distribution over the code's symbols.

    Example:
        >>> print(f"{ji.coding.expected_length([2, 2, 2, 3, 3], [.3, .3, .1, .2, .1]):.1f}")
        2.3
    """
    symbols, operand = _split_symbols(p)
    d = as_operand(operand, "p")
    check_broadcast_labels({"code": code, "p": p})
    if isinstance(code, Code):
        code = code.lengths if symbols is None else [len(code.encode([s])) for s in symbols]
    lengths = as_float(code, "code", compute_dtype(d))
    constraints.non_negative.check(lengths, "code")
    if not isinstance(d, Classes) or lengths.shape[-1:] != (d.num_classes,):
        raise ValueError(f"`p` must be a distribution over the code's symbols, {lengths.shape}.")
    broadcast_batches(code=lengths.shape[:-1], p=d.batch_shape)
    return evaluate_measure(_expected_length, (d,), lengths)


def _expected_length(d: Classes, lengths: Numbers) -> PerBatch:
    return jnp.sum(d.class_probs() * jnp.where(lengths < 0, jnp.nan, lengths), -1)
