//! JSON text straight into values.

use super::{Heap, Value, number};

/// How deeply a request, an inventory object or any other JSON may nest.
pub(crate) const MAX_DEPTH: usize = 512;

/// How numbers are read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Numbers {
    AsWritten,
    /// As Gatekeeper hands objects to OPA: 1000000 becomes `1e+06`.
    ThroughFloat,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("invalid JSON at byte {0}")]
    Syntax(usize),
    #[error("JSON nests deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
}

/// `stack` is working space, which is left as it was found.
pub(crate) fn parse(text: &str, numbers: Numbers, heap: &mut Heap, stack: &mut Vec<Value>) -> Result<Value, JsonError> {
    let base = stack.len();
    let mut parser = Parser { text, at: 0, depth: 0, numbers, heap, stack };
    let value = parser.value().filter(|_| parser.peek().is_none());
    parser.stack.truncate(base);
    value.ok_or(if parser.depth > MAX_DEPTH { JsonError::TooDeep } else { JsonError::Syntax(parser.at) })
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    numbers: Numbers,
    heap: &'a mut Heap,
    stack: &'a mut Vec<Value>,
}

impl Parser<'_> {
    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.text.as_bytes().get(self.at)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\t' | b'\r') {
                return Some(byte);
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[inline(always)]
    fn value(&mut self) -> Option<Value> {
        match self.peek()? {
            // SAFETY: the next byte is a quote.
            b'"' => unsafe { self.string() },
            b'{' => self.collection::<true>(),
            b'[' => self.collection::<false>(),
            _ => self.scalar(),
        }
    }

    fn collection<const OBJECT: bool>(&mut self) -> Option<Value> {
        let close = if OBJECT { b'}' } else { b']' };
        self.at += 1;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return None;
        }
        let base = self.stack.len();
        while !self.eat(close) {
            if self.stack.len() > base && !self.eat(b',') {
                return None;
            }
            if OBJECT {
                if self.peek()? != b'"' {
                    return None;
                }
                // SAFETY: the next byte is a quote.
                let key = unsafe { self.string() }?;
                self.stack.push(key);
                if !self.eat(b':') {
                    return None;
                }
            }
            let value = self.value()?;
            self.stack.push(value);
        }
        let items = &mut self.stack[base..];
        let value = if OBJECT { self.heap.object(items.as_chunks_mut().0) } else { self.heap.array(items) };
        self.stack.truncate(base);
        self.depth -= 1;
        Some(value)
    }

    fn scalar(&mut self) -> Option<Value> {
        let rest = self.text.get(self.at..)?;
        for (word, value) in [("true", Value::TRUE), ("false", Value::FALSE), ("null", Value::NULL)] {
            if rest.starts_with(word) {
                self.at += word.len();
                return Some(value);
            }
        }
        let text = rest.get(..number_length(rest.as_bytes())?)?;
        let value = if text.len() <= 6 && text.bytes().all(|byte| byte.is_ascii_digit()) {
            Value::index(text.bytes().fold(0, |sum, digit| sum * 10 + usize::from(digit - b'0')))
        } else if self.numbers == Numbers::ThroughFloat {
            let float = text.parse().ok().filter(|float: &f64| float.is_finite())?;
            self.heap.number(&number::format_shortest(float, 6))
        } else {
            self.heap.number(text)
        };
        self.at += text.len();
        Some(value)
    }

    /// Moves to the next quote, backslash or control character, and returns it with the text before it.
    ///
    /// # Safety
    /// The byte before `at` must be ASCII.
    #[inline(always)]
    unsafe fn plain_run<'t>(text: &'t str, at: &mut usize) -> Option<(&'t str, u8)> {
        const ONES: u64 = 0x0101_0101_0101_0101;
        let bytes = text.as_bytes();
        let start = *at;
        let mut end = start;
        while let Some(word) = bytes.get(end..).and_then(<[u8]>::first_chunk) {
            let word = u64::from_le_bytes(*word);
            let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
            let found =
                (below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5c), 1) | below(word, 0x20)) & (ONES << 7);
            if found != 0 {
                end += found.trailing_zeros() as usize / 8;
                break;
            }
            end += 8;
        }
        while !matches!(bytes.get(end)?, b'"' | b'\\' | ..0x20) {
            end += 1;
        }
        *at = end + 1;
        // SAFETY: `start` follows an ASCII byte and `end` is at one.
        Some((unsafe { text.get_unchecked(start..end) }, bytes[end]))
    }

    /// # Safety
    /// The next byte must be the opening quote.
    unsafe fn string(&mut self) -> Option<Value> {
        self.at += 1;
        // SAFETY: the byte before is the opening quote.
        match unsafe { Self::plain_run(self.text, &mut self.at) }? {
            (text, b'"') => Some(self.heap.string(text)),
            (text, b'\\') => self.escaped_string(text.to_owned()),
            _ => None,
        }
    }

    #[cold]
    fn escaped_string(&mut self, mut out: String) -> Option<Value> {
        loop {
            let escape = *self.text.as_bytes().get(self.at)?;
            self.at += 1;
            out.push(match escape {
                b'"' | b'\\' | b'/' => char::from(escape),
                b'b' => '\u{8}',
                b'f' => '\u{c}',
                b'n' => '\n',
                b'r' => '\r',
                b't' => '\t',
                b'u' => self.code_point()?,
                _ => return None,
            });
            // SAFETY: the byte before ends an escape, and every valid escape is ASCII.
            let (text, end) = unsafe { Self::plain_run(self.text, &mut self.at) }?;
            out.push_str(text);
            match end {
                b'"' => return Some(self.heap.string(&out)),
                b'\\' => {}
                _ => return None,
            }
        }
    }

    /// As in Go, half of a surrogate pair reads as U+FFFD.
    fn code_point(&mut self) -> Option<char> {
        let unit = |at: usize| {
            let digits = self.text.get(at..at + 4).filter(|digits| !digits.starts_with('+'))?;
            u16::from_str_radix(digits, 16).ok()
        };
        let first = unit(self.at)?;
        let second = self.text[self.at + 4..].starts_with("\\u").then(|| unit(self.at + 6)).flatten();
        let decoded = char::decode_utf16([first, second.unwrap_or(0)]).next()?.unwrap_or(char::REPLACEMENT_CHARACTER);
        self.at += if decoded.len_utf16() == 2 { 10 } else { 4 };
        Some(decoded)
    }
}

fn number_length(bytes: &[u8]) -> Option<usize> {
    let digits = |from: usize| {
        let count = bytes.iter().skip(from).take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(from + count)
    };
    let start = usize::from(bytes.first() == Some(&b'-'));
    let mut end = if bytes.get(start) == Some(&b'0') { start + 1 } else { digits(start)? };
    if bytes.get(end) == Some(&b'.') {
        end = digits(end + 1)?;
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) {
        end = digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))))?;
    }
    Some(end)
}
