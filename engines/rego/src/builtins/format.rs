//! `sprintf`: Go's `fmt` on the integers, floats and strings that OPA passes to it, mistakes included.

use std::{borrow::Cow, fmt::Write};

use num_bigint::{BigInt, Sign};

use witgate_engine_kit::go::write_quoted;

use crate::value::{
    Value,
    number::{self, Digits},
    text::write_bare,
};

/// Go refuses widths and precisions above this.
const MAX_WIDTH: usize = 1_000_000;

enum Operand<'a> {
    /// An integer, with the name of its Go type.
    Integer(BigInt, &'static str),
    Float(f64),
    Text(Cow<'a, str>),
}

impl<'a> Operand<'a> {
    fn of(value: &'a Value) -> Self {
        if let Some(integer) = number::written_integer(*value) {
            Self::Integer(integer, if value.as_i64().is_some() { "int" } else { "*big.Int" })
        } else if let Some(float) = number::to_f64(*value).filter(|float| float.is_finite()) {
            Self::Float(float)
        } else {
            Self::Text(value.as_str().map_or_else(|| value.to_string().into(), Into::into))
        }
    }

    fn type_name(&self) -> &'static str {
        match self {
            Self::Integer(_, name) => name,
            Self::Float(_) => "float64",
            Self::Text(_) => "string",
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Spec {
    plus: bool,
    minus: bool,
    sharp: bool,
    space: bool,
    zero: bool,
    width: usize,
    precision: Option<usize>,
}

struct Directives<'a> {
    rest: &'a str,
    values: &'a [Value],
    next: usize,
    reordered: bool,
    bad_index: bool,
}

pub(super) fn sprintf(out: &mut String, layout: &str, values: &[Value]) -> Option<()> {
    let mut directives = Directives { rest: layout, values, next: 0, reordered: false, bad_index: false };
    while let Some(at) = directives.rest.bytes().position(|byte| byte == b'%') {
        out.push_str(&directives.rest[..at]);
        directives.rest = &directives.rest[at + 1..];
        directives.write_one(out);
    }
    out.push_str(directives.rest);
    if !directives.reordered && directives.next < values.len() {
        for (index, value) in values[directives.next..].iter().enumerate() {
            out.push_str(if index == 0 { "%!(EXTRA " } else { ", " });
            write_typed(out, &Operand::of(value), Spec::default());
        }
        out.push(')');
    }
    Some(())
}

impl Directives<'_> {
    fn eat(&mut self, c: char) -> bool {
        self.rest.strip_prefix(c).map(|rest| self.rest = rest).is_some()
    }

    fn number(&mut self) -> Option<usize> {
        let (digits, rest) = self.rest.split_at(self.rest.bytes().take_while(u8::is_ascii_digit).count());
        let number = digits.parse().ok().filter(|&number| number / 10 <= MAX_WIDTH);
        self.rest = if number.is_none() && !digits.is_empty() { "" } else { rest };
        number
    }

    /// Reads `[n]`, and says whether it was there and well formed.
    fn index(&mut self) -> bool {
        if !self.eat('[') {
            return false;
        }
        self.reordered = true;
        let inside = self.rest.split_once(']').filter(|_| self.rest.len() > 1).map(|(inside, rest)| {
            self.rest = rest;
            inside
        });
        let index = inside.filter(|text| !text.starts_with('+')).and_then(|text| text.parse::<usize>().ok());
        match index.filter(|index| (1..=self.values.len()).contains(index)) {
            Some(index) => self.next = index - 1,
            None => self.bad_index = true,
        }
        index.is_some()
    }

    /// The width or precision that `*` takes from the values.
    fn starred(&mut self) -> Option<i64> {
        let value = self.values.get(self.next)?;
        self.next += 1;
        value.as_i64().filter(|number| number.unsigned_abs() <= MAX_WIDTH as u64)
    }

    fn write_one(&mut self, out: &mut String) {
        if let Some(&value) = self.values.get(self.next)
            && (value.as_small().is_some() || !value.is_number())
            && (self.eat('v') || (!value.is_number() && self.eat('s')))
        {
            self.next += 1;
            return write_bare(out, value);
        }
        let spec = self.spec(out);
        let Some(verb) = self.rest.chars().next() else { return out.push_str("%!(NOVERB)") };
        self.eat(verb);
        match self.values.get(self.next) {
            _ if verb == '%' => out.push('%'),
            _ if self.bad_index => _ = write!(out, "%!{verb}(BADINDEX)"),
            None => _ = write!(out, "%!{verb}(MISSING)"),
            Some(value) => {
                self.next += 1;
                write_operand(out, &Operand::of(value), verb, spec);
            }
        }
    }

    fn spec(&mut self, out: &mut String) -> Spec {
        let mut spec = Spec::default();
        while let Some(flag) = self.rest.chars().next().filter(|&c| "+-# 0".contains(c)) {
            self.eat(flag);
            *match flag {
                '+' => &mut spec.plus,
                '-' => &mut spec.minus,
                '#' => &mut spec.sharp,
                ' ' => &mut spec.space,
                _ => &mut spec.zero,
            } = true;
        }
        self.bad_index = false;
        let mut indexed = self.index();
        if self.eat('*') {
            let width = self.starred();
            if width.is_none() {
                out.push_str("%!(BADWIDTH)");
            }
            spec.minus |= width.is_some_and(i64::is_negative);
            spec.width = width.unwrap_or(0).unsigned_abs() as usize;
            indexed = false;
        } else if let Some(width) = self.number() {
            spec.width = width;
            self.bad_index |= indexed;
        }
        if self.rest.len() > 1 && self.eat('.') {
            self.bad_index |= indexed;
            indexed = self.index();
            if self.eat('*') {
                spec.precision = self.starred().and_then(|precision| usize::try_from(precision).ok());
                indexed = false;
                if spec.precision.is_none() {
                    out.push_str("%!(BADPREC)");
                }
            } else {
                spec.precision = Some(self.number().unwrap_or(0));
            }
        }
        if !indexed {
            self.index();
        }
        spec
    }
}

fn write_typed(out: &mut String, operand: &Operand, spec: Spec) {
    out.extend([operand.type_name(), "="]);
    write_verb(out, operand, 'v', spec);
}

fn write_operand(out: &mut String, operand: &Operand, verb: char, spec: Spec) {
    match (verb, operand) {
        ('T', _) => write_verb(out, &Operand::Text(operand.type_name().into()), 's', spec),
        ('v', Operand::Text(_)) if spec.sharp => {
            write_verb(out, operand, 'q', Spec { sharp: false, plus: false, ..spec })
        }
        ('v', _) => write_verb(out, operand, verb, Spec { sharp: false, plus: false, ..spec }),
        _ => write_verb(out, operand, verb, spec),
    }
}

fn write_verb(out: &mut String, operand: &Operand, verb: char, spec: Spec) {
    let text = match operand {
        Operand::Text(text) => format_text(text, verb, spec).map(|body| padded("", &body, spec)),
        Operand::Integer(integer, "*big.Int") if verb == 's' => format_integer(integer, 'd', spec),
        Operand::Integer(integer, _) => format_integer(integer, verb, spec),
        Operand::Float(float) => {
            format_float(float.abs(), verb, spec).map(|body| padded(sign(float.is_sign_negative(), spec), &body, spec))
        }
    };
    match text {
        Some(text) => out.push_str(&text),
        None => {
            _ = write!(out, "%!{verb}(");
            write_typed(out, operand, spec);
            out.push(')');
        }
    }
}

fn sign(negative: bool, spec: Spec) -> &'static str {
    [(negative, "-"), (spec.plus, "+"), (spec.space, " ")].iter().find(|(on, _)| *on).map_or("", |(_, sign)| sign)
}

fn padded(sign: &str, body: &str, spec: Spec) -> String {
    let missing = spec.width.saturating_sub(sign.len() + body.chars().count());
    match (spec.minus, spec.zero) {
        (true, _) => [sign, body, &" ".repeat(missing)].concat(),
        (_, true) => [sign, &"0".repeat(missing), body].concat(),
        _ => [&" ".repeat(missing), sign, body].concat(),
    }
}

fn format_text(text: &str, verb: char, spec: Spec) -> Option<String> {
    let limit = spec.precision.unwrap_or(usize::MAX);
    let mut body: String = text.chars().take(limit).collect();
    match verb {
        'v' | 's' => {}
        'q' if spec.sharp
            && !body.contains(|c: char| matches!(c, '`' | '\u{feff}' | '\u{7f}') || (c < ' ' && c != '\t')) =>
        {
            body = format!("`{body}`");
        }
        'q' => {
            let plain = std::mem::take(&mut body);
            write_quoted(&mut body, &plain, spec.plus);
        }
        'x' | 'X' => {
            body.clear();
            for (index, byte) in text.bytes().take(limit).enumerate() {
                if spec.space && index > 0 {
                    body.push(' ');
                }
                if spec.sharp && (spec.space || index == 0) {
                    body.push_str("0x");
                }
                _ = write!(body, "{byte:02x}");
            }
            return Some(cased(body, verb));
        }
        _ => return None,
    }
    Some(body)
}

fn cased(text: String, verb: char) -> String {
    if verb.is_ascii_uppercase() { text.to_ascii_uppercase() } else { text }
}

/// The padded text.
fn format_integer(integer: &BigInt, verb: char, spec: Spec) -> Option<String> {
    let character = || u32::try_from(integer).ok().and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER);
    let sign = sign(integer.sign() == Sign::Minus, spec);
    let spaced = Spec { zero: false, ..spec };
    let (radix, prefix) = match verb {
        'v' | 'd' => (10, ""),
        'b' => (2, "0b"),
        'o' => (8, "0"),
        'O' => (8, ""),
        'x' | 'X' => (16, "0x"),
        'c' => return Some(padded("", &character().to_string(), spec)),
        'U' => return Some(padded("", &format!("U+{:04X}", i64::try_from(integer).ok()?), spaced)),
        'q' => {
            let mut quoted = String::new();
            write_quoted(&mut quoted, &character().to_string(), spec.plus);
            let inner = quoted[1..quoted.len() - 1].replace("\\\"", "\"").replace('\'', "\\'");
            return Some(padded("", &format!("'{inner}'"), spec));
        }
        _ => return None,
    };
    if spec.precision == Some(0) && integer.sign() == Sign::NoSign {
        return Some(padded("", "", spaced));
    }
    let length =
        spec.precision.unwrap_or(if spec.zero && !spec.minus { spec.width.saturating_sub(sign.len()) } else { 0 });
    let digits = integer.magnitude().to_str_radix(radix);
    let digits = "0".repeat(length.saturating_sub(digits.len())) + &digits;
    let prefix = if spec.sharp && !(verb == 'o' && digits.starts_with('0')) { prefix } else { "" };
    let body = if verb == 'O' { format!("0o{digits}") } else { cased(format!("{prefix}{digits}"), verb) };
    Some(padded(sign, &body, spaced))
}

fn format_float(float: f64, verb: char, spec: Spec) -> Option<String> {
    // Rust refuses greater precisions, and a float has no digit but 0 beyond it.
    let precision = spec.precision.map(|precision| precision.min(u16::MAX as usize - 1));
    let places = precision.unwrap_or(6);
    let text = match (verb.to_ascii_lowercase(), precision) {
        ('f', _) => format!("{float:.places$}"),
        ('e', _) => {
            let text = format!("{float:.places$e}");
            let (mantissa, exponent) = text.split_once('e')?;
            format!("{mantissa}e{:+03}", exponent.parse::<i32>().ok()?)
        }
        ('b', _) if verb == 'b' => {
            let (mantissa, exponent) = binary_parts(float);
            format!("{mantissa}p{exponent:+}")
        }
        ('x', _) => hexadecimal(float, precision),
        _ if verb == 'V' => return None,
        ('v' | 'g', None) => number::format_shortest(float, 6),
        ('v' | 'g', Some(precision)) => {
            Digits::parse(&format!("{float:.*e}", precision.max(1) - 1)).general(precision.max(1) as i64)
        }
        _ => return None,
    };
    if !spec.sharp || verb == 'b' {
        return Some(cased(text, verb));
    }
    // `#` keeps the point, and with some verbs trailing zeros.
    let (digits, exponent) =
        text.split_at(text.rfind(if text.starts_with("0x") { 'p' } else { 'e' }).unwrap_or(text.len()));
    let wanted = if matches!(verb, 'v' | 'g' | 'G' | 'x') { places } else { 0 };
    let shown = digits.trim_start_matches(['0', '.']).replace('.', "").len().max(usize::from(digits == "0"));
    let point = if digits.contains('.') { "" } else { "." };
    Some(cased([digits, point, &"0".repeat(wanted.saturating_sub(shown)), exponent].concat(), verb))
}

/// The whole mantissa and the power of two that it is multiplied by.
fn binary_parts(float: f64) -> (u64, i64) {
    let exponent = float.to_bits() >> 52;
    let fraction = float.to_bits() & ((1 << 52) - 1);
    (fraction | exponent.min(1) << 52, exponent.max(1) as i64 - 1075)
}

fn hexadecimal(float: f64, precision: Option<usize>) -> String {
    let (mantissa, exponent) = binary_parts(float);
    let shift = if mantissa == 0 { 0 } else { mantissa.leading_zeros() - 11 };
    let (mut mantissa, mut exponent) =
        (mantissa << shift, if mantissa == 0 { 0 } else { exponent + 52 - i64::from(shift) });
    if let Some(dropped) = precision.filter(|&precision| precision < 13).map(|precision| 52 - 4 * precision) {
        mantissa = (mantissa + (1 << (dropped - 1)) - 1 + (mantissa >> dropped & 1)) >> dropped << dropped;
        let carry = mantissa >> 53;
        mantissa >>= carry;
        exponent += carry as i64;
    }
    let digits = format!("{mantissa:014x}");
    let first = &digits[..1];
    let rest = digits[1..].trim_end_matches('0');
    let rest = format!("{rest:0<width$}", width = precision.unwrap_or(0));
    format!("0x{first}{}{rest}p{exponent:+03}", if rest.is_empty() { "" } else { "." })
}
