// ukd-select, run once for each line of standard input, which holds its arguments between tabs.
#include <iostream>
#include <sstream>

#define main(...) runOnce(__VA_ARGS__)
#include "main.cpp"
#undef main

int main() {
    for (std::string line; std::getline(std::cin, line);) {
        std::vector<std::string> words{"ukd-select"};
        std::istringstream stream(line);
        for (std::string word; std::getline(stream, word, '\t');) words.push_back(word);
        std::vector<char*> arguments;
        for (std::string& word : words) arguments.push_back(word.data());
        arguments.push_back(nullptr);
        const int status = runOnce(words.size(), arguments.data());
        std::cout << "exit " << status << std::endl;
    }
}
