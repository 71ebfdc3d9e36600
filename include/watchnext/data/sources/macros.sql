-- Parsers of single values. Each returns NULL for a value that it cannot parse. Times are microseconds since the epoch.

CREATE MACRO clean_value(x) AS CASE
    WHEN lower(trim(x)) NOT IN ('', 'na', 'n/a', '#n/a', 'nan', 'nat', 'null', 'none', '\n', '-', '<na>') THEN trim(x) END;

-- Fewer null markers than clean_value: in free text, NA is a country.
CREATE MACRO clean_text(x) AS list_transform(
    [regexp_replace(replace(x, chr(13) || chr(10), chr(10)), '^[\s\pZ]+|[\s\pZ]+$|\x00', '', 'g')],
    lambda text: CASE WHEN text NOT IN ('', 'NULL', 'null', '\N', 'N/A', '#N/A', 'NaN', 'nan') THEN text END)[1];

CREATE MACRO strip_zero_fraction(x) AS CASE
    WHEN suffix(x, '0') THEN regexp_replace(x, '^(0|-?[1-9]\d*)(\.0+|,00?)$', '\1') ELSE x END;

CREATE MACRO is_nested_json(x) AS CASE
    WHEN prefix(x, '[') THEN list_has_any(json_type(x, '$[*]'), ['ARRAY', 'OBJECT']) ELSE prefix(x, '{') END;

CREATE MACRO json_to_text(x) AS CASE
    WHEN prefix(x, '"') THEN x ->> '$'
    WHEN prefix(x, '[') THEN array_to_string(x ->> '$[*]', '|')
    ELSE strip_zero_fraction(x::VARCHAR) END;

-- Above 2^53 a float has lost its last digits.
CREATE MACRO format_integer(x) AS CASE WHEN x = floor(x) AND abs(x) < 9007199254740992 THEN x::BIGINT::VARCHAR END;

CREATE MACRO format_number(x) AS coalesce(format_integer(x), CASE WHEN NOT isnan(x) THEN x::VARCHAR END);

-- Control characters indicate a broken quote or a wrong encoding, and PostgreSQL cannot store NUL.
CREATE MACRO parse_id(x) AS CASE
    WHEN strlen(x) <= 256 AND x NOT IN ('', '\N', 'NULL', 'null') AND NOT regexp_matches(x, '[\x00-\x1f]') THEN x END;

-- In a file without types, 7.0 is the integer 7, and 1.23457E+11 is an id that a spreadsheet has rounded.
CREATE MACRO parse_untyped_id(x) AS CASE
    WHEN NOT contains(x, '+') OR NOT regexp_full_match(x, '\d[.,]\d+[eE]\+\d+') THEN strip_zero_fraction(x) END;

CREATE MACRO parse_category(x) AS CASE
    WHEN lower(x) IN ('true', 'false') THEN lower(x) ELSE strip_zero_fraction(x) END;

CREATE MACRO parse_flag(x) AS CASE
    WHEN lower(x) IN ('true', 't', 'yes', 'y', '1', '1.0', '1,0') THEN true
    WHEN lower(x) IN ('false', 'f', 'no', 'n', '0', '0.0', '0,0') THEN false END;

CREATE MACRO parse_point_number(x) AS CASE
    WHEN regexp_full_match(x, '[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?') THEN try_cast(x AS DOUBLE)
    WHEN regexp_full_match(x, '[+-]?[1-9]\d{0,2}([,''\pZ]\d{3})+(\.\d*)?')
        THEN try_cast(regexp_replace(x, '[,''\pZ]', '', 'g') AS DOUBLE) END;

CREATE MACRO parse_comma_number(x) AS parse_point_number(translate(x, ',.', '.,'));

-- Seconds in 00:01:05, 1 day 02:00:00 or PT1M5S.
CREATE MACRO parse_duration(x) AS epoch_us(try_cast(CASE
    WHEN regexp_full_match(x, '(\d+ days?,? )?\d+:\d\d:\d\d(\.\d+)?') THEN replace(x, ',', '')
    WHEN regexp_full_match(x, 'P(\d+D)?(T(\d+H)?(\d+M)?([\d.]+S)?)?') AND length(x) > 2 THEN regexp_replace(
        x, 'P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?', '0\1 days 0\2 hours 0\3 minutes 0\4 seconds')
    END AS INTERVAL)) / 1e6;

-- `a|b`, or a list that JSON, Python or PostgreSQL has written into a text cell.
CREATE MACRO parse_tags(x) AS nullif(array_to_string(list_sort(list_distinct(list_transform(
    CASE WHEN regexp_full_match(x, '\[[^|]*\]|\{[^|]*\}')
        THEN list_transform(string_split_regex(x[2:-2], ',|'' '''), lambda tag: trim(trim(tag), '''"'))
        ELSE string_split(x, '|') END,
    lambda tag: nullif(trim(tag), '')))), '|'), '');

CREATE MACRO split_embedding(x) AS try_cast(string_split_regex(trim(x, '[]{} '), '[|,\s]+') AS FLOAT[]);

CREATE MACRO check_embedding(x) AS CASE WHEN list_count(x) = len(x) AND isfinite(list_sum(x)) THEN x END;

-- For the years 1973 to 2286, the ranges of seconds, milliseconds, microseconds and nanoseconds do not overlap.
CREATE MACRO parse_epoch(x) AS CASE
    WHEN x >= 1e8 AND x < 1e10 THEN (x * 1000000)::BIGINT
    WHEN x >= 1e11 AND x < 1e13 THEN (x * 1000)::BIGINT
    WHEN x >= 1e14 AND x < 1e16 THEN x::BIGINT
    WHEN x >= 1e17 AND x < 9e18 THEN (x // 1000)::BIGINT END;

CREATE MACRO is_iso_time(x) AS regexp_full_match(
    x, '\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d+)?(Z| UTC|[+-]\d\d(:?\d\d)?)?)?');

CREATE MACRO is_placeholder_time(x) AS regexp_matches(x, '(?i)^([+-]?infinity$|000[01]-|9999-12-31|0?1/0?1/0001)');

CREATE MACRO parse_dmy(x) AS try_strptime(x, ['%d/%m/%Y', '%d-%m-%Y']);

CREATE MACRO parse_mdy(x) AS try_strptime(x, ['%m/%d/%Y', '%m-%d-%Y']);

CREATE MACRO parse_date(x, date_order) AS coalesce(
    CASE WHEN date_order = 'mdy' THEN parse_mdy(x) ELSE parse_dmy(x) END,
    try_strptime(regexp_replace(x, '([A-Z]{3})[A-Z]*\.?|,', '\1', 'g'),
        ['%Y-%m-%d', '%Y/%m/%d', '%Y.%m.%d', '%d.%m.%Y', '%d %b %Y', '%d-%b-%Y', '%b %d %Y']))::DATE;

-- ISO 8601 and counts since 1970 are returned unchanged.
CREATE MACRO to_iso_time(x, date_order) AS CASE
    WHEN is_iso_time(x) OR regexp_full_match(x, '\d+([.,]\d*)?') THEN x
    ELSE list_transform([regexp_extract(upper(x),
        '^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?(.*?\d{4}.*?)'
            || '(?:(?:T|,? +)([01]?\d|2[0-3])(:\d\d)(:\d\d(?:[.,]\d+)?)?\pZ?([AP]M)?'
            || ' ?(Z|UTC|GMT)?([+-]\d\d(?::?\d\d)?)?)?$',
        ['date', 'hour', 'minute', 'second', 'half', 'zone', 'shift'])],
    lambda part: parse_date(part.date, date_order)
        || CASE WHEN part.hour = '' THEN '' ELSE ' '
            || CASE WHEN part.half = '' THEN part.hour::INT ELSE part.hour::INT % 12 + 12 * (part.half = 'PM')::INT END
            || part.minute || coalesce(nullif(replace(part.second, ',', '.'), ''), ':00')
            || coalesce(nullif(part.shift, ''), CASE WHEN part.zone = '' THEN '' ELSE 'Z' END) END)[1] END;

-- A cast to TIMESTAMP ignores the offset, and is much faster than one to TIMESTAMPTZ.
CREATE MACRO parse_iso_time(x) AS CASE
    WHEN suffix(x, 'Z') OR suffix(x, '+00:00') OR suffix(x, '+00') OR suffix(x, 'UTC')
        THEN epoch_us(try_cast(x AS TIMESTAMP))
    WHEN regexp_matches(x, ':.*[+-]') THEN epoch_us(try_cast(x AS TIMESTAMPTZ))
    WHEN contains(x, '-') THEN from_local(epoch_us(try_cast(x AS TIMESTAMP)))
    WHEN regexp_full_match(x, '\d+') THEN parse_epoch(try_cast(x AS BIGINT))
    ELSE parse_epoch(try_cast(replace(x, ',', '.') AS DOUBLE)) END;
