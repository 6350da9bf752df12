//! `regex.globs_match`: whether some text fits two patterns of characters, sets and dots, each with `*` or `+` at most.
//!
//! OPA's search misses some overlaps, such as that of `a` and `ab*`. Policies rely on its results, so this one does too.

use std::{iter::Peekable, ops::RangeInclusive, str::Chars};

#[derive(PartialEq)]
struct Token {
    /// None for a dot.
    members: Option<Vec<RangeInclusive<char>>>,
    is_set: bool,
    /// `*` or `+`.
    repeat: Option<char>,
}

impl Token {
    fn meets(&self, other: &Self) -> bool {
        let (Some(left), Some(right)) = (&self.members, &other.members) else { return true };
        left.iter().any(|left| right.iter().any(|right| left.start() <= right.end() && right.start() <= left.end()))
    }
}

/// None if a pattern is malformed.
pub(super) fn overlap(left: &str, right: &str) -> Option<bool> {
    let (left, right) = (tokens(left)?, tokens(right)?);
    // What both have at their ends is compared first. Of each such run, the innermost token stays.
    let start = plain_run(left.iter().zip(&right)).map(|length| length.saturating_sub(1));
    let rest = start.and_then(|start| {
        let (left, right) = (&left[start..], &right[start..]);
        let cut = plain_run(left.iter().rev().zip(right.iter().rev()))?.saturating_sub(1);
        Some((&left[..left.len() - cut], &right[..right.len() - cut]))
    });
    Some(rest.is_some_and(|(left, right)| in_step(left, right)))
}

/// How many pairs come before the first repetition. None if one of them has no character in common.
fn plain_run<'a>(pairs: impl Iterator<Item = (&'a Token, &'a Token)>) -> Option<usize> {
    let mut plain = pairs.take_while(|(left, right)| left.repeat.or(right.repeat).is_none());
    plain.try_fold(0, |length, (left, right)| left.meets(right).then_some(length + 1))
}

fn in_step(left: &[Token], right: &[Token]) -> bool {
    let Some(length) = plain_run(left.iter().zip(right)) else { return false };
    match (&left[length..], &right[length..]) {
        (left @ [Token { repeat: Some(_), .. }, ..], right @ [_, ..]) => repeating(left, right),
        (left @ [_, ..], right @ [_, ..]) => repeating(right, left),
        (left, right) => left.is_empty() && right.is_empty(),
    }
}

/// The first token of `pattern` repeats. Neither is empty.
fn repeating(pattern: &[Token], other: &[Token]) -> bool {
    let (repeated, after) = (&pattern[0], &pattern[1..]);
    if repeated.repeat == Some('*') {
        return takes_up(repeated, after, other);
    }
    repeated.meets(&other[0])
        && (takes_up(repeated, after, &other[1..]) || other[0].repeat.is_some() && in_step(after, other))
}

/// Whether `after` fits what is left of `other`, once `repeated` has taken up any number of its tokens.
fn takes_up(repeated: &Token, after: &[Token], other: &[Token]) -> bool {
    for (at, token) in other.iter().enumerate() {
        if after.first().is_some_and(|next| next.meets(token)) && in_step(after, &other[at..]) {
            return true;
        }
        if !repeated.meets(token) {
            return false;
        }
    }
    after.is_empty()
}

fn tokens(pattern: &str) -> Option<Vec<Token>> {
    let mut rest = pattern.chars().peekable();
    let mut all = Vec::<Token>::new();
    while let Some((c, is_escaped)) = character(&mut rest)? {
        let members = match c {
            _ if is_escaped => Some(vec![c..=c]),
            ']' | '*' | '+' => return None,
            '.' => None,
            '[' => Some(set(&mut rest)?),
            _ => Some(vec![c..=c]),
        };
        let token = Token { members, is_set: c == '[' && !is_escaped, repeat: rest.next_if(|c| "*+".contains(*c)) };
        // Two repetitions of the same token count as one.
        match all.last_mut().filter(|last| (&last.members, last.is_set) == (&token.members, token.is_set)) {
            Some(last) if last.repeat.and(token.repeat).is_some() => last.repeat = last.repeat.max(token.repeat),
            _ => all.push(token),
        }
    }
    Some(all)
}

/// The next character, if any, and whether it was escaped.
fn character(rest: &mut Peekable<Chars>) -> Option<Option<(char, bool)>> {
    Some(match rest.next() {
        Some('\\') => Some((rest.next()?, true)),
        other => other.map(|c| (c, false)),
    })
}

/// After `[`.
fn set(rest: &mut Peekable<Chars>) -> Option<Vec<RangeInclusive<char>>> {
    let mut members = Vec::new();
    loop {
        let low = match character(rest)?? {
            (']', false) => return Some(members),
            ('-', false) => return None,
            (low, _) => low,
        };
        members.push(match rest.next_if_eq(&'-').map_or(Some(Some((low, true))), |_| character(rest))?? {
            (']' | '-', false) => return None,
            (high, _) => (low <= high).then_some(low..=high)?,
        });
    }
}
