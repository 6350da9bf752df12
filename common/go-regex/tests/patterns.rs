//! Translations, run by both crates. The Rego engine's tests compare them with Go itself.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use witgate_go_regex::{Error, translate, translate_leniently};

#[test]
fn patterns_match_what_they_match_in_go() {
    let cases = [
        (r#"labels: {"owner"}"#, r#"labels: {"owner"}"#, true),
        (r"^a{2}b{1,}\{c}x{,2}$", "aab{c}x{,2}", true),
        (r"container \<a\>", "container <a>", true),
        (r"^\Q[a]\E\101$", "[a]A", true),
        (r"^[\w-.][a&&b][[:]$", "-&:", true),
        (r"^[\S][^\D]$", "\u{b}7", true),
        (r"\s", "\u{b}", false),
        (r"\d|\w", "٣", false),
        (r"(?P<1>a)(?P<n>b)(?P<n>c)\b", "abcé", true),
    ];
    for (pattern, text, matches) in cases {
        let translated = translate(pattern).unwrap();
        assert_eq!(regex::Regex::new(&translated).unwrap().is_match(text), matches, "{pattern}");
        assert_eq!(regex_lite::Regex::new(&translated).unwrap().is_match(text), matches, "{pattern}");
    }
}

#[test]
fn what_go_refuses_is_refused_with_its_cause() {
    let cases = [
        ("a**", Error::Operand),
        (r"(\Q\E?i)", Error::Operand),
        ("a{1001}", Error::Count),
        ("(?=a)", Error::Group),
        (r"(a)\1", Error::Escape),
        (r"\x+1", Error::Escape),
        ("[z-a]", Error::Class),
        ("[[:]:]]", Error::Class),
    ];
    for (pattern, cause) in cases {
        assert_eq!(translate(pattern), Err(cause), "{pattern}");
    }
}

#[test]
fn pythons_additions_are_taken_leniently() {
    let cases = [
        (r"^{caf\u00e9[\U0001F600]}$", "{café😀}"),
        ("(?x) ^ a{2} \\  b  # [ what (? \\y\n c $", "aa bc"),
        ("^(?x: a )b c#$", "ab c#"),
        (r"(?u)^a*+b{02}c{0,2000}\s$", "abb\u{b}"),
        ("^[[:]x:]$", ":x:]"),
    ];
    for (pattern, text) in cases {
        assert!(translate(pattern).is_err(), "{pattern}");
        assert!(regex_lite::Regex::new(&translate_leniently(pattern).unwrap()).unwrap().is_match(text), "{pattern}");
    }
}

mod fuzz {
    use super::*;

    const PIECES: &str = r"a b K . * + ? | ( ) (?: (?i) (?s) (?m) (?U) (?) (?P<n> (?<1> ^ $ \d \D \w \W \s \S \b \B \A \z \Q \E \x41 \x{ \101 \0 \ \n {2} {1,} {,2} { } [ [^ ] - [: :] [:alpha:] [:^upper:] && ~~ · #";

    #[test]
    fn both_crates_find_the_same_in_a_translation() {
        let samples = [r"^(?:[a-z]+\.)*[\w-]{1,3}$", r"(?i)(?P<n>a|b)+?\s*[^\d[:punct:]]", "a", ""];
        let check = |pattern: &String| {
            let (Ok(translated), lenient) = (translate(pattern), translate_leniently(pattern)) else { return false };
            assert!(lenient.is_ok() || pattern.contains("{0"));
            let lite = regex_lite::RegexBuilder::new(&translated).size_limit(1 << 16).build();
            let (Ok(lite), Ok(full)) = (lite, regex::Regex::new(&translated)) else { return false };
            for text in ["", "ab.K-1", "A b\n\u{b}[:]", "aab{,2}&~#"] {
                assert_eq!(lite.is_match(text), full.is_match(text), "{translated} in {text:?}");
            }
            true
        };
        witgate_fuzz::run("regular expressions", 300, |random| random.edited(&samples, PIECES), check);
    }
}
