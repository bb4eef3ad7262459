// The operations that are too long or too rare to be worth inlining.
#include "select/core.h"

#include <algorithm>

#include "select/tables.h"

namespace ukd::core {

// Each block on the heap starts with the address of the one before it.
void* Arena::grow(size_t bytes) {
    const size_t size = std::max(bytes, 4 * (blockBytes - 1));
    char* block = static_cast<char*>(::operator new(16 + size));
    std::memcpy(block, &newest_, sizeof newest_);
    newest_ = block, block_ = block + 16, left_ = size - bytes;
    return block_ + left_;
}

Arena::~Arena() {
    while (void* block = newest_) {
        std::memcpy(&newest_, block, sizeof newest_);
        ::operator delete(block);
    }
}

Text intern(std::string_view text, Arena& arena) {
    const auto precedes = [](Text word, std::string_view text) { return word->text < text; };
    const Text* found = std::lower_bound(allWords.begin(), allWords.end(), text, precedes);
    if (found != allWords.end() && (*found)->text == text) return *found;
    return arena.keep(Word{text, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == text.npos, true});
}

bool haveSameText(Text a, Text b) { return a->text == b->text; }

Bool equal(Array a, Array b) { return Bool(std::equal(a.begin(), a.end(), b.begin(), b.end()), areKnown(a, b)); }

Bool equal(Any a, Any b) {
    if (areKnown(asFloat(a), asFloat(b))) return Bool(exact(a) == exact(b));
    if (a.kind != b.kind) return {};
    if (a.kind == Any::text) return equal(as<Text>(a), as<Text>(b));
    if (a.kind == Any::array) return equal(as<Array>(a), as<Array>(b));
    return Bool(a.number == b.number, isKnown(a));
}

namespace {

using Unsigned = unsigned __int128;

// An exact product of Ints. Like the Python library's, it gives up past 1,024 bits.
class Product {
public:
    bool times(int64_t factor) {
        Unsigned carry = 0;
        for (size_t index = 0; index < size_; ++index, carry >>= 64) {
            limbs_[index] = carry += Unsigned{limbs_[index]} * magnitude(factor);
        }
        if (carry) limbs_[size_++] = carry;
        if (!factor) size_ = 1;
        isNegative_ = isNegative_ != (factor < 0) && limbs_[size_ - 1];
        return size_ <= 16;
    }
    Int whole() const { return fitted(isNegative_ ? -Wide{limbs_[0]} : limbs_[0], size_ == 1); }
    double real() const {
        const size_t low = size_ > 2 ? size_ - 2 : 0;
        // The lower limbs matter only for breaking a tie in the rounding.
        const bool isInexact = std::any_of(limbs_, limbs_ + low, [](uint64_t limb) { return limb; });
        const double size = std::ldexp(double(Unsigned{limbs_[low + 1]} << 64 | limbs_[low] | isInexact), 64 * low);
        return isNegative_ ? -size : size;
    }

private:
    uint64_t limbs_[17] = {1};
    size_t size_ = 1;
    bool isNegative_ = false;
};

}  // namespace

Any addNumbers(Numbers numbers) {
    const Any* next = numbers.begin();
    Wide whole = 0;
    for (; next != numbers.end() && next->kind == Any::whole; ++next) whole += next->number;
    if (next == numbers.end()) return fitted(whole);
    Float sum(next == numbers.begin() ? -0.0 : double(whole));
    for (; next != numbers.end(); ++next) sum = add(sum, *next);
    return sum;
}

Any multiplyNumbers(Numbers numbers) {
    const Any* next = numbers.begin();
    Product whole;
    for (; next != numbers.end() && next->kind == Any::whole; ++next) {
        if (!whole.times(next->number)) return {};
    }
    if (next == numbers.end()) return whole.whole();
    Float product(whole.real());
    for (; next != numbers.end(); ++next) product = multiply(product, *next);
    return product;
}

// Converting both to doubles first would round three times.
Float divideInts(int64_t a, int64_t b) {
    if (!a || !b) return ifFinite(double(a) / double(b));
    const int shift = 64 + __builtin_clzll(magnitude(a));
    const Unsigned scaled = Unsigned{magnitude(a)} << shift;
    const double size = std::ldexp(double(scaled / magnitude(b) | (scaled % magnitude(b) != 0)), -shift);
    return Float((a < 0) != (b < 0) ? -size : size);
}

Any power(Any base, Any exponent) {
    if (base.kind != Any::whole || exponent.kind != Any::whole || exponent.number < 0) {
        return ifFinite(std::pow(asFloat(base).value, asFloat(exponent).value), areKnown(base, exponent));
    }
    // Past 64 factors the result has overflowed, or else it repeats.
    int64_t count = exponent.number > 64 ? 64 + exponent.number % 2 : exponent.number;
    Int result(1);
    while (count--) result = multiply(result, as<Int>(base));
    return result;
}

Array list(Scope& s, std::initializer_list<Int> items) {
    int64_t *values = s.arena->allocate<int64_t>(items.size()), *next = values;
    for (const Int item : items) {
        if (!item.known) return {};
        *next++ = item.value;
    }
    return {values, items.size()};
}

Array slice(Array items, Int start, Int stop) {
    const auto place = [&](Int x) {
        return std::clamp<int64_t>(x.value < 0 ? x.value + items.size : x.value, 0, items.size);
    };
    if (!areKnown(items, start, stop)) return {};
    return {items.items + place(start), size_t(std::max(place(start), place(stop)) - place(start))};
}

Int sumOf(Array items) { return fitted(std::accumulate(items.begin(), items.end(), Wide{0}), items.known); }
Int leastOf(Array items) { return items.size ? Int(*std::min_element(items.begin(), items.end())) : Int(); }
Int greatestOf(Array items) { return items.size ? Int(*std::max_element(items.begin(), items.end())) : Int(); }

Int productOf(Array items) {
    Int small(1, items.known);
    for (int64_t item : items) small = multiply(small, Int(item));
    if (small.known || !items.known) return small;
    Product product;
    for (int64_t item : items) {
        if (!product.times(item)) return {};
    }
    return product.whole();
}

Text before(Scope& s, Text word, Text separator) {
    if (!word || !separator || separator->text.empty()) return nullptr;
    const size_t end = word->text.find(separator->text);
    return end == word->text.npos ? word : intern(word->text.substr(0, end), *s.arena);
}

Int at(Span<Code> codes, Text word) {
    for (const Code& code : codes) {
        if (code.word == word) return Int(code.number);
    }
    return {};
}

}  // namespace ukd::core
