//! Go's time layouts, which spell a format by how it shows 15:04:05 on 2 January 2006 at -0700.

use std::fmt::Write;

use jiff::{Timestamp, Zoned, civil::Date};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const DAYS: [&str; 7] = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];

/// Each comes before any that is a prefix of it.
const FIELDS: &str = "January Jan Monday Mon MST 2006 002 01 02 03 04 05 06 15 __2 _2 1 2 3 4 5 PM pm \
    -070000 -07:00:00 -0700 -07:00 -07 Z070000 Z07:00:00 Z0700 Z07:00 Z07";

fn named(layout: &str) -> &str {
    match layout {
        "ANSIC" => "Mon Jan _2 15:04:05 2006",
        "UnixDate" => "Mon Jan _2 15:04:05 MST 2006",
        "RubyDate" => "Mon Jan 02 15:04:05 -0700 2006",
        "RFC822" => "02 Jan 06 15:04 MST",
        "RFC822Z" => "02 Jan 06 15:04 -0700",
        "RFC850" => "Monday, 02-Jan-06 15:04:05 MST",
        "RFC1123" => "Mon, 02 Jan 2006 15:04:05 MST",
        "RFC1123Z" => "Mon, 02 Jan 2006 15:04:05 -0700",
        "RFC3339" => "2006-01-02T15:04:05Z07:00",
        "RFC3339Nano" => "2006-01-02T15:04:05.999999999Z07:00",
        other => other,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Piece<'a> {
    Literal(char),
    Field(&'static str),
    /// A separator, then zeros or nines.
    Fraction(&'a str),
}

fn pieces(layout: &str) -> Vec<Piece<'_>> {
    let mut rest = named(layout);
    let mut pieces = Vec::new();
    while let Some(first) = rest.chars().next() {
        let is_field = |field: &&str| {
            rest.strip_prefix(*field).is_some_and(|after| match *field {
                "Jan" | "Mon" => !after.starts_with(|c: char| c.is_ascii_lowercase()),
                "_2" => !after.starts_with("006"),
                _ => true,
            })
        };
        let digits = rest.strip_prefix(['.', ',']).map_or("", leading_digits);
        let is_fraction = !digits.is_empty() && ['0', '9'].iter().any(|&digit| digits.chars().all(|c| c == digit));
        let (piece, length) = match FIELDS.split(' ').find(is_field) {
            Some(field) => (Piece::Field(field), field.len()),
            None if is_fraction => (Piece::Fraction(&rest[..=digits.len()]), digits.len() + 1),
            None => (Piece::Literal(first), first.len_utf8()),
        };
        pieces.push(piece);
        rest = &rest[length..];
    }
    pieces
}

fn leading_digits(text: &str) -> &str {
    &text[..text.bytes().take_while(u8::is_ascii_digit).count()]
}

pub(super) fn format(layout: &str, time: &Zoned) -> String {
    let mut out = String::new();
    for piece in pieces(layout) {
        match piece {
            Piece::Literal(c) => out.push(c),
            Piece::Field(field) => write_field(&mut out, field, time),
            Piece::Fraction(field) => {
                let all = format!("{}{:09}", &field[..1], time.subsec_nanosecond());
                let shown = &all[..field.len().min(all.len())];
                out.push_str(if field.ends_with('9') {
                    shown.trim_end_matches('0').trim_end_matches(['.', ','])
                } else {
                    shown
                });
            }
        }
    }
    out
}

fn write_field(out: &mut String, field: &str, time: &Zoned) {
    let month = MONTHS[time.month() as usize - 1];
    let day = DAYS[time.weekday().to_sunday_zero_offset() as usize];
    let number = match field {
        "January" | "Monday" => return out.push_str(if field == "Monday" { day } else { month }),
        "Jan" | "Mon" => return out.push_str(&(if field == "Mon" { day } else { month })[..3]),
        "MST" => return out.push_str(time.time_zone().to_offset_info(time.timestamp()).abbreviation()),
        "PM" | "pm" if time.hour() >= 12 => return out.push_str(field),
        "PM" | "pm" => return out.push_str(if field == "PM" { "AM" } else { "am" }),
        "2006" => time.year(),
        "06" => time.year() % 100,
        "1" | "01" => time.month().into(),
        "2" | "02" | "_2" => time.day().into(),
        "002" | "__2" => time.day_of_year(),
        "15" => time.hour().into(),
        "3" | "03" => i16::from(time.hour() + 11) % 12 + 1,
        "4" | "04" => time.minute().into(),
        "5" | "05" => time.second().into(),
        _ => return write_offset(out, field, time.offset().seconds()),
    };
    let width = field.len();
    _ = if field.starts_with('_') { write!(out, "{number:width$}") } else { write!(out, "{number:0width$}") };
}

fn write_offset(out: &mut String, field: &str, seconds: i32) {
    if seconds == 0 && field.starts_with('Z') {
        return out.push('Z');
    }
    let sign = if seconds <= -60 { '-' } else { '+' };
    let seconds = seconds.abs();
    _ = write!(out, "{sign}{:02}", seconds / 3600);
    for part in [seconds / 60 % 60, seconds % 60].iter().take(field.matches("00").count()) {
        _ = write!(out, "{}{part:02}", if field.contains(':') { ":" } else { "" });
    }
}

#[derive(Default)]
struct TimeParser<'a> {
    rest: &'a str,
    year: i32,
    month: Option<i32>,
    day: Option<i32>,
    day_of_year: Option<i32>,
    hour: i32,
    minute: i32,
    second: i32,
    nanosecond: i32,
    afternoon: Option<bool>,
    offset: i32,
}

pub(super) fn parse(layout: &str, text: &str) -> Option<Timestamp> {
    let pieces = pieces(layout);
    let mut parser = TimeParser { rest: text, ..TimeParser::default() };
    for (index, &piece) in pieces.iter().enumerate() {
        match piece {
            Piece::Literal(' ') if index > 0 && pieces[index - 1] == piece => {}
            Piece::Literal(' ') if parser.rest.is_empty() || parser.rest.starts_with(' ') => {
                parser.rest = parser.rest.trim_start_matches(' ');
            }
            Piece::Literal(c) => parser.rest = parser.rest.strip_prefix(c)?,
            Piece::Fraction(field) if field.ends_with('9') => _ = parser.fraction(None),
            Piece::Fraction(field) => parser.fraction(Some(field.len() - 1))?,
            Piece::Field(field) => {
                parser.field(field)?;
                // Seconds may have a fraction that the layout does not mention.
                let next = pieces[index + 1..].iter().find(|piece| !matches!(piece, Piece::Literal(_)));
                if matches!(field, "5" | "05") && !matches!(next, Some(Piece::Fraction(_))) {
                    parser.fraction(None);
                }
            }
        }
    }
    parser.finish()
}

impl TimeParser<'_> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn number(&mut self, fewest_digits: usize, most_digits: usize, largest: i32) -> Option<i32> {
        let length = leading_digits(self.rest).len().min(most_digits);
        let (digits, rest) = self.rest.split_at(length);
        self.rest = rest;
        digits.parse().ok().filter(|&number| length >= fewest_digits && number <= largest)
    }

    fn fraction(&mut self, length: Option<usize>) -> Option<()> {
        let rest = self.rest.strip_prefix(['.', ','])?;
        let digits = leading_digits(rest);
        let digits = digits.get(..length.unwrap_or(digits.len())).filter(|digits| !digits.is_empty())?;
        self.nanosecond = format!("{digits:0<9.9}").parse().ok()?;
        self.rest = &rest[digits.len()..];
        Some(())
    }

    fn name(&mut self, names: &[&str], short: bool) -> Option<i32> {
        names.iter().zip(1..).find_map(|(name, number)| {
            let name = if short { &name[..3] } else { name };
            self.rest = self.rest.split_at_checked(name.len()).filter(|(start, _)| start.eq_ignore_ascii_case(name))?.1;
            Some(number)
        })
    }

    fn field(&mut self, field: &str) -> Option<()> {
        field.matches('_').for_each(|_| _ = self.eat(" "));
        let fewest = if field.starts_with('0') { field.len() } else { 1 };
        match field {
            "January" | "Jan" => self.month = Some(self.name(&MONTHS, field == "Jan")?),
            "Monday" | "Mon" => _ = self.name(&DAYS, field == "Mon")?,
            "MST" => self.abbreviation()?,
            "PM" | "pm" if self.eat(field) => self.afternoon = Some(true),
            "PM" | "pm" => self.afternoon = Some(self.eat(if field == "PM" { "AM" } else { "am" }).then_some(false)?),
            "2006" => self.year = self.number(4, 4, 9999)?,
            "06" => self.year = self.number(2, 2, 99).map(|year| year + if year >= 69 { 1900 } else { 2000 })?,
            "1" | "01" => self.month = Some(self.number(fewest, 2, 12)?),
            "2" | "02" | "_2" => self.day = Some(self.number(fewest, 2, 31)?),
            "002" | "__2" => self.day_of_year = Some(self.number(fewest, 3, 366)?),
            "15" => self.hour = self.number(1, 2, 23)?,
            "3" | "03" => self.hour = self.number(fewest, 2, 12)?,
            "4" | "04" => self.minute = self.number(fewest, 2, 59)?,
            "5" | "05" => self.second = self.number(fewest, 2, 59)?,
            _ if field.starts_with('Z') && self.eat("Z") => self.offset = 0,
            _ => {
                let sign = if self.eat("+") { 1 } else { self.eat("-").then_some(-1)? };
                self.offset = sign * 3600 * self.number(2, 2, 24)?;
                for unit in [60, 1].iter().take(field.matches("00").count()) {
                    if field.contains(':') && !self.eat(":") {
                        return None;
                    }
                    self.offset += sign * unit * self.number(2, 2, 60)?;
                }
            }
        }
        Some(())
    }

    /// A zone's abbreviation is checked but, as in Go, shifts nothing.
    fn abbreviation(&mut self) -> Option<()> {
        if self.rest.len() < 3 {
            return None;
        }
        if self.eat("UTC") || self.eat("ChST") || self.eat("MeST") {
            return Some(());
        }
        let is_gmt = self.eat("GMT");
        if self.eat("+") || self.eat("-") {
            return self.number(1, 9, 23).map(drop);
        }
        let (name, rest) =
            self.rest.split_at(if is_gmt { 0 } else { self.rest.bytes().take_while(u8::is_ascii_uppercase).count() });
        self.rest = rest;
        (is_gmt || name.len() == 3 || name == "WITA" || (matches!(name.len(), 4 | 5) && name.ends_with('T')))
            .then_some(())
    }

    fn finish(self) -> Option<Timestamp> {
        let date = match self.day_of_year {
            Some(day) => Date::new(self.year as i16, 1, 1).ok()?.with().day_of_year(day as i16).build().ok()?,
            None => Date::new(self.year as i16, self.month.unwrap_or(1) as i8, self.day.unwrap_or(1) as i8).ok()?,
        };
        let agrees = |given: Option<i32>, actual: i8| given.is_none_or(|given| given == i32::from(actual));
        if !self.rest.is_empty() || !agrees(self.month, date.month()) || !agrees(self.day, date.day()) {
            return None;
        }
        let hour = match self.afternoon {
            Some(true) if self.hour < 12 => self.hour + 12,
            Some(false) if self.hour == 12 => 0,
            _ => self.hour,
        };
        let local = date.at(hour as i8, self.minute as i8, self.second as i8, self.nanosecond);
        jiff::tz::Offset::from_seconds(self.offset).ok()?.to_timestamp(local).ok()
    }
}
